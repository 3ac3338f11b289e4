"""robustlr's side of the timings: the client's step of `robustlr federate`, and the server's."""

import json
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import robustlr
from experiments.harness.trainer import KEY
from experiments.harness.workloads import Counted, Timed
from robustlr import training
from robustlr._tree import named_leaves
from robustlr.privacy import secret_key
from robustlr.simulation import client_step, make_plan


def prepare(case: str, workload: Any, texts: list[str], labels: np.ndarray) -> Timed:
    options = {"clients": 1, "rounds": 1, "local_steps": 1, "batch_size": workload.batch, "max_tokens": workload.tokens}
    with tempfile.TemporaryDirectory() as folder:
        rows = "".join(json.dumps({"text": t, "label": int(y)}) + "\n" for t, y in zip(texts, labels, strict=True))
        Path(folder, "train.jsonl").write_text(rows)
        Path(folder, "dev.jsonl").write_text('{"text": "a", "label": 0}\n{"text": "b", "label": 1}\n')
        plan = make_plan(training.FederateConfig(data=(folder,), model=workload.model, epsilon=6, **options))
    microbatch, lengths = plan.learner.batching(plan.arrays["train"])
    held = jax.device_put((plan.params, plan.arrays["train"], lengths, secret_key(), plan.first, None))
    step = jax.jit(lambda *args: client_step(plan, microbatch, *args))
    batches = np.arange(len(texts), dtype=np.int32).reshape(workload.steps, -1)
    terms = np.array([1, workload.batch, 1, 0.1], np.float32)  # At a sample rate of 1, the batch is the peer's.
    kernels = (x for path, x in named_leaves(plan.params).items() if "/layers/" in path and x.ndim == 2)
    work = (
        2 * optax.tree.size(list(kernels)) * np.asarray(lengths).sum() / workload.steps
    )  # Two passes, with no padding.
    return Counted(lambda: [jax.block_until_ready(step(*held, rows, terms)) for rows in batches], lambda: float(work))


def server_step(count: int, width: int) -> tuple[Timed, list[np.ndarray]]:
    """FedSVD's compiled step on three clients' updates, and the products that it refactorises."""
    rng = np.random.default_rng(0)
    Bs, As = (rng.standard_normal(shape, np.float32) for shape in ((count, 3, width, 8), (count, 8, width)))
    base, federation = jax.numpy.zeros((width, width)), robustlr.federated.Federation("fedsvd")
    params, message = federation.init(
        jax.device_put([robustlr.LoRA(base, A, 0 * B[0]) for B, A in zip(Bs, As, strict=True)])
    )
    arguments = KEY, params, message, jax.device_put({f"{index}/B": B for index, B in enumerate(Bs)})
    step = jax.jit(federation.server_step)
    jax.block_until_ready(step(*arguments))
    return lambda: jax.block_until_ready(step(*arguments)), list(Bs.mean(1) @ As)

"""robustlr's side of the timings: the step of `robustlr train`, with AdamW and clipping."""

import numpy as np
import optax

import robustlr
from experiments.harness.trainer import KEY, factors, timed_steps
from experiments.harness.workloads import CLASSES, CYCLE, Timed, Workload
from robustlr.models import build
from robustlr.objectives import Objective


def prepare(case: str, workload: Workload, x: np.ndarray, y: np.ndarray) -> Timed:
    name, low_rank = case.removesuffix("-low-rank"), case.endswith("-low-rank")
    network = build(KEY, workload.model, x.shape[1:], CLASSES)
    params, optimizer = network.params, optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))
    if low_rank:
        params = factors(network, workload, x)
        optimizer = robustlr.optim.dlrt(optimizer, beta=0.075, coefficient_steps=CYCLE - 1, align=False)
    method, penalty = (name, None) if name in ("fgsm", "pgd") else ("fgsm", name)
    objective = Objective(method, eps=8 / 255, penalty=penalty, weight=penalty and 0.1)  # type: ignore[arg-type]
    return timed_steps(network, params, optimizer, (x, y), steps=CYCLE if low_rank else 1, objective=objective)

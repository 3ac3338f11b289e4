"""robustlr's side of the timings: the step of `robustlr train`, with AdamW and clipping."""

import jax
import numpy as np
import optax

import robustlr
from experiments.speed.ours import KEY, cycle_of, device, factors, peak_device_bytes
from experiments.speed.workloads import CLASSES, CYCLE, Timed, Workload
from robustlr.models import build
from robustlr.objectives import Objective
from robustlr.training import Tally, TrainState, make_step

__all__ = ["device", "peak_device_bytes", "prepare"]


def prepare(case: str, workload: Workload, x: np.ndarray, y: np.ndarray) -> Timed:
    name, low_rank = case.removesuffix("-low-rank"), case.endswith("-low-rank")
    network = build(KEY, workload.model, x.shape[1:], CLASSES)
    params, optimizer = network.params, optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))
    if low_rank:
        params, optimizer = (
            factors(network, workload, x),
            robustlr.optim.dlrt(optimizer, coefficient_steps=CYCLE - 1, align=False),
        )
    method, penalty = (name, None) if name in ("fgsm", "pgd") else ("fgsm", name)
    objective = Objective(method, eps=8 / 255, penalty=penalty, weight=penalty and 0.1)  # type: ignore[arg-type]
    forward, steady = robustlr.factored(network.train), robustlr.factored(network.steady)
    step = make_step(forward, optimizer, augmentation="none", objective=objective, penalty_fn=steady)
    state = TrainState(params, network.state, optimizer.init(params), Tally.empty(), objective.init(jax.device_put(x)))
    return cycle_of(step, state, *jax.device_put((x, y)), low_rank=low_rank, steps=CYCLE if low_rank else 1)

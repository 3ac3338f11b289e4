"""robustlr's side of the timings: the step of `robustlr train`, and a gradient alone."""

import functools

import jax
import numpy as np
import optax

import robustlr
from experiments.gtsono.step_times import Solve
from experiments.harness.trainer import KEY, gradient_work, timed_steps
from experiments.harness.workloads import CLASSES, Counted, Timed
from robustlr import optim
from robustlr.models import build

_RATE = 1e-3
_OPTIMIZERS = {
    "adam": optax.adam(_RATE),
    "sgd": optax.sgd(_RATE, 0.9),
    "gda": optim.gda(_RATE),
    "c-gtsono": optim.gtsono(_RATE, mask=functools.partial(jax.tree.map, lambda leaf: leaf.ndim == 4)),
    **dict.fromkeys(("snopt", "batch-adversary"), optim.snopt(_RATE)),
    **dict.fromkeys(("gtsono", "refresh"), optim.gtsono(_RATE)),
}


def prepare(case: str, work: Solve, x: np.ndarray, y: np.ndarray) -> Timed:
    network = build(KEY, "ode-cnn", x.shape[1:], CLASSES, solver={"steps": work.solver_steps})
    forward, batch = robustlr.factored(network.train), jax.device_put((x, y))
    if case == "gradient":

        def loss(params: optax.Params, x: jax.Array, y: jax.Array) -> jax.Array:
            return optax.softmax_cross_entropy_with_integer_labels(forward(params, network.state, x, KEY)[0], y).mean()

        gradient = jax.jit(jax.grad(loss))
        return Counted(
            lambda: [jax.block_until_ready(gradient(network.params, *batch)) for _ in range(work.steps)],
            lambda: gradient_work(network, network.params, network.state, batch[0]),
        )

    refresh, rho = case == "refresh", 0.05 if case == "batch-adversary" else None
    steps = 1 if refresh else work.steps
    return timed_steps(network, network.params, _OPTIMIZERS[case], batch, steps=steps, rho=rho, refresh=refresh)

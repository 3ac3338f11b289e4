"""robustlr's side of the benchmark."""

import functools
from typing import Any

import jax
import numpy as np
import optax

import robustlr
from experiments.harness.trainer import KEY, factors, timed_steps
from experiments.harness.workloads import CLASSES, CYCLE, Timed, Workload
from robustlr.models import Network, build


def prepare(case: str, workload: Workload, x: np.ndarray, y: np.ndarray) -> Timed:
    network = build(KEY, workload.model, x.shape[1:], CLASSES)
    params = network.params if case == "dense" else factors(network, workload, x)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
    if case != "dense":
        beta, align = 0.0 if case == "dlrt" else 0.075, case == "own-loop"  # The trainer averages nothing.
        optimizer = robustlr.optim.dlrt(optimizer, beta=beta, coefficient_steps=CYCLE - 1, align=align)
    if case in ("input-gradient", "pgd"):
        return _attack(case, network, params, *jax.device_put((x, y)))
    if case == "own-loop":
        return _own_loop(network, params, optimizer, *jax.device_put((x, y)))
    return timed_steps(network, params, optimizer, (x, y))


def _own_loop(network: Network, params: Any, optimizer: Any, x: jax.Array, y: jax.Array) -> Timed:
    """The plainest loop: one jitted step, every gradient on every batch, and no donated buffers."""
    forward = robustlr.factored(network.train)

    @jax.jit
    def step(params: Any, rest: Any, state: Any, x: jax.Array, y: jax.Array) -> tuple[Any, Any, Any]:
        def loss(params: Any) -> tuple[jax.Array, Any]:
            logits, new_rest = forward(params, rest, x, KEY)
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), new_rest

        grads, rest = jax.grad(loss, has_aux=True)(params)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), rest, state

    carried = params, network.state, optimizer.init(params)

    def cycle() -> None:
        nonlocal carried
        for _ in range(CYCLE):
            carried = step(*carried, x, y)
        jax.block_until_ready(carried)

    return cycle


def _attack(case: str, network: Network, params: Any, x: jax.Array, y: jax.Array) -> Timed:
    """A whole `CYCLE`-step attack, its clean and final forward passes included, or as many lone gradients."""
    infer = robustlr.factored(network.infer)

    def apply_fn(weights: Any, x: jax.Array) -> jax.Array:
        return infer(*weights, x)

    weights = params, network.state
    if case == "pgd":
        pgd = functools.partial(robustlr.attacks.pgd, KEY, apply_fn, norm="linf", eps=8 / 255, steps=CYCLE)
        attack = jax.jit(pgd)
        return lambda: jax.block_until_ready(attack(weights, x, y))

    def loss(x: jax.Array, weights: Any, y: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(apply_fn(weights, x), y).sum()

    gradient = jax.jit(jax.grad(loss))
    return lambda: [gradient(x, weights, y).block_until_ready() for _ in range(CYCLE)]

"""robustlr's side of the benchmark."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import robustlr
from experiments.speed.workloads import CLASSES, CYCLE, Timed, Workload
from robustlr.models import Network, build
from robustlr.training import Tally, TrainState, make_step

KEY = jax.random.key(0)


def device() -> str:
    return jax.devices()[0].device_kind


def peak_device_bytes() -> int | None:
    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


def prepare(case: str, workload: Workload, x: np.ndarray, y: np.ndarray) -> Timed:
    network = build(KEY, workload.model, x.shape[1:], CLASSES)
    params = network.params if case == "dense" else factors(network, workload, x)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
    if case != "dense":
        beta, align = 0.0 if case == "dlrt" else 0.075, case == "own-loop"  # The trainer averages nothing.
        optimizer = robustlr.optim.dlrt(optimizer, beta=beta, coefficient_steps=CYCLE - 1, align=align)
    batch = jax.device_put((x, y))
    if case in ("input-gradient", "pgd"):
        return _attack(case, network, params, *batch)
    return (_own_loop if case == "own-loop" else _trainer)(network, params, optimizer, *batch)


def factors(network: Network, workload: Workload, x: np.ndarray) -> Any:
    def capacity(layer: robustlr.Layer) -> tuple[int, int]:
        return workload.capacities(layer.n_in, layer.n_out, pointwise=not layer.window)

    def rank(layer: robustlr.Layer) -> tuple[int, int]:
        return capacity(layer)[0] // 2, capacity(layer)[1] // 2

    return robustlr.initialize(KEY, network.infer, network.params, network.state, x, rank=rank, capacity=capacity)


def _trainer(network: Network, params: Any, optimizer: Any, x: jax.Array, y: jax.Array) -> Timed:
    """The step of `robustlr train`, with its guard against non-finite gradients."""
    step = make_step(robustlr.factored(network.train), optimizer, augmentation="none")
    state = TrainState(params, network.state, optimizer.init(params), Tally.empty())
    return cycle_of(step, state, x, y, low_rank=params is not network.params)


def cycle_of(
    step: Callable[..., TrainState],
    state: TrainState,
    x: jax.Array,
    y: jax.Array,
    *,
    low_rank: bool,
    steps: int = CYCLE,
) -> Timed:
    def cycle() -> None:
        nonlocal state
        for index in range(steps):
            state = step(state, KEY, index, x, y, low_rank and index == 0)
        jax.block_until_ready(state)
        if state.tally.skipped:
            raise FloatingPointError("A timed step was not finite.")

    return cycle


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

"""The step of `robustlr train`, outside its loop. No other file of the experiments builds a plan or a step of it."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
import optax

import robustlr
from experiments.harness.workloads import CYCLE, Counted, Timed, Workload
from robustlr import training
from robustlr.models import Network
from robustlr.objectives import Objective
from robustlr.training import LOOK_EVERY, Tally, TrainState, batches, make_plan, make_step
from robustlr.weights import multiply_adds

KEY = jax.random.key(0)


def device() -> str:
    return jax.devices()[0].device_kind


def peak_device_bytes() -> int | None:
    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


def factors(network: Network, workload: Workload, x: np.ndarray) -> Any:
    """Fresh factors at the workload's capacities."""

    def capacity(layer: robustlr.Layer) -> tuple[int, int]:
        return workload.capacities(layer.n_in, layer.n_out, pointwise=not layer.window)

    def rank(layer: robustlr.Layer) -> tuple[int, int]:
        return capacity(layer)[0] // 2, capacity(layer)[1] // 2

    return robustlr.initialize(KEY, network.infer, network.params, network.state, x, rank=rank, capacity=capacity)


def step_of(
    network: Network,
    optimizer: optax.GradientTransformation,
    objective: Objective | None = None,
    *,
    augmentation: str = "none",
    rho: float | None = None,
) -> Callable[..., TrainState]:
    """`step(state, key, index, x, y, basis_gradients, refresh=False)`, with its guard against non-finite gradients."""
    forward, steady = robustlr.factored(network.train), robustlr.factored(network.steady)
    return make_step(forward, optimizer, augmentation=augmentation, objective=objective, penalty_fn=steady, rho=rho)


def first_state(
    params: Any, rest: Any, optimizer: optax.GradientTransformation, objective: Objective | None, x: jax.Array
) -> TrainState:
    own = objective.init(x) if objective else None
    tally = Tally.empty(penalty=own is not None and own.controller is not None)
    return TrainState(params, rest, optimizer.init(params), tally, own)


def timed_steps(
    network: Network,
    params: Any,
    optimizer: optax.GradientTransformation,
    batch: tuple[Any, Any],
    *,
    steps: int = CYCLE,
    objective: Objective | None = None,
    rho: float | None = None,
    refresh: bool = False,
) -> Timed:
    """That many steps on one batch. The first moves the bases, unless `params` are the network's dense ones."""
    step = functools.partial(step_of(network, optimizer, objective, rho=rho), refresh=refresh)
    x, y = jax.device_put(batch)
    state = first_state(params, network.state, optimizer, objective, x)
    low_rank, shapes = params is not network.params, jax.eval_shape(lambda: (params, network.state))

    def work() -> float:
        usual, first = (gradient_work(network, shapes[0], shapes[1], x, bases=bases) for bases in (False, True))
        return usual + (first - usual) / steps

    timed = _cycle(step, state, x, y, low_rank, steps)
    return timed if objective or rho or refresh else Counted(timed, work)


def gradient_work(network: Network, params: Any, rest: Any, x: jax.Array, *, bases: bool = True) -> int:
    """The multiply-adds of the products and convolutions in one gradient."""
    forward = robustlr.factored(network.train, convolutions="native")

    def total(params: Any, rest: Any) -> jax.Array:
        return forward(params if bases else robustlr.freeze_bases(params), rest, x, KEY)[0].sum()

    return multiply_adds(jax.make_jaxpr(jax.grad(total))(params, rest).jaxpr)


def large_product() -> Counted:
    """What the machine can do at best, in float32 at its default precision."""
    size = 2048 if device() == "cpu" else 8192
    matrix, square = jax.random.normal(KEY, (size, size)), jax.jit(lambda a: a @ a)
    return Counted(lambda: jax.block_until_ready([square(matrix) for _ in range(3)]), lambda: 3 * size**3)


def _cycle(step: Any, state: TrainState, x: jax.Array, y: jax.Array, low_rank: bool, steps: int) -> Timed:
    def cycle() -> None:
        nonlocal state
        for index in range(steps):
            state = step(state, KEY, index, x, y, low_rank and index == 0)
        jax.block_until_ready(state)
        if state.tally.skipped:
            raise FloatingPointError("A timed step was not finite.")

    return cycle


def state_shapes(config: training.Config) -> TrainState:
    return make_plan(config).state_template()


class Stepper:
    """The steps of a run, without its validation and checkpoints."""

    def __init__(self, config: training.Config) -> None:
        plan = make_plan(config)
        self._feed, self.steps_per_epoch = batches(plan, 0), plan.steps_per_epoch
        self._step, self._period = plan.step(), plan.config.refresh_every
        self._state, self._key = plan.devices.replicate((plan.first_state(), plan.key("steps")))

    def timed(self, steps: int, *, reading: bool = False) -> Timed:
        """That many steps with their refreshes: on the run's batches if `reading`, or else on one that is there."""
        return functools.partial(self._take, steps, self._feed if reading else itertools.repeat(next(self._feed)))

    def _take(self, steps: int, source: Iterable[Any]) -> None:
        for taken, (index, examples) in enumerate(itertools.islice(source, steps)):
            refresh = bool(self._period) and taken % self._period == 0
            self._state = self._step(self._state, self._key, index, *examples, False, refresh=refresh)
            if (taken + 1) % LOOK_EVERY == 0:  # As the trainer does.
                jax.block_until_ready(self._state)
        jax.block_until_ready(self._state)

"""Decides, between epochs and when the ranks settle, whether new capacities are worth compiling the step again."""

import dataclasses

import jax

from robustlr import optim
from robustlr.optim import capacities
from robustlr.training._plan import Plan
from robustlr.training._step import TrainState
from robustlr.weights import factors_in

_LEAST_SAVING = 0.15  # Of a step's multiply-adds.
_CRAMPED = 0.75  # A rank that fills more of its capacity leaves the basis little room to move.

# A fixed model of a small CPU. Reading the clock would make a resumed run differ from an unbroken one.
_COMPILE_SECONDS_PER_KERNEL = 3
_FORWARD_MULTIPLY_ADDS_PER_SECOND = 1.2e10
_NEGLIGIBLE_SECONDS = 10


def refit_capacities(plan: Plan, state: TrainState, index: int) -> TrainState:
    """Shrinks the capacities if the steps from `index` on repay it, and grows them if ranks need room again."""
    headroom = 2 if index < plan.adaptive_steps else 1
    now, fitted = capacities_of(state), capacities(state.optimizer_state, headroom=headroom)
    cost_now, cost_fitted = (sum(layer.multiply_adds for layer in plan.layers(c)) for c in (now, fitted))
    examples_left = ((plan.adaptive_steps if headroom > 1 else plan.steps) - index) * plan.config.batch_size
    seconds_saved = (cost_now - cost_fitted) * examples_left / _FORWARD_MULTIPLY_ADDS_PER_SECOND
    repays = _COMPILE_SECONDS_PER_KERNEL * len(now) <= max(seconds_saved, _NEGLIGIBLE_SECONDS)
    shrinks = repays and cost_fitted <= (1 - _LEAST_SAVING) * cost_now

    sides = (zip(ranks, now[path], fitted[path], strict=True) for path, ranks in ranks_of(plan, state).items())
    grows = any(rank > _CRAMPED * old and new > old for side in sides for rank, old, new in side)
    if not (shrinks or grows):
        return state
    params, optimizer_state = optim.resize(state.params, state.optimizer_state, headroom=headroom)
    return dataclasses.replace(state, params=params, optimizer_state=optimizer_state)


def ranks_of(plan: Plan, state: TrainState) -> dict[str, list[int]]:
    ranks = jax.device_get(optim.ranks(state.optimizer_state)) if plan.cycles else {}
    return {path: pair.tolist() for path, pair in ranks.items()}


def capacities_of(state: TrainState) -> dict[str, list[int]]:
    return {path: list(weight.S.shape[-2:]) for path, weight in factors_in(state.params).items()}

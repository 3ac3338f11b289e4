"""Penalties by name, and the weights that go with them."""

import inspect
from collections.abc import Callable
from typing import Any

import jax

from robustlr import regularizers
from robustlr._checks import Scalar, check_choice, check_number
from robustlr.objectives._method import Step
from robustlr.regularizers import Controller, adaptive_weight, steady_weight

Penalty = Callable[..., jax.Array]

_FUNCTIONS: dict[str, Penalty] = {name: getattr(regularizers, name) for name in ("elle", "gradalign", "llr", "cure")}
PENALTIES = {name + ending: function for name, function in _FUNCTIONS.items() for ending in ("", "-a")}

DEFAULT_SHARE = 0.01  # By default, the weighted penalty is this share of the loss.


def is_adaptive(penalty: Any) -> bool:
    return isinstance(penalty, str) and "-a" in penalty


def as_penalty(penalty: str | Penalty) -> Penalty:
    if callable(penalty):
        return penalty
    check_choice("penalty", penalty, PENALTIES)
    return PENALTIES[penalty]


def as_controller(penalty: str | Penalty, weight: Scalar | Controller | None) -> Controller:
    if isinstance(weight, Controller):
        return weight
    rule = adaptive_weight if is_adaptive(penalty) else steady_weight
    if weight is None:
        return rule(DEFAULT_SHARE, relative=True)
    check_number("weight", weight)
    return rule(weight)


def measure(
    key: jax.Array, penalty: Penalty, step: Step, loss_fn: Callable[..., jax.Array], adversarial: jax.Array, stride: int
) -> jax.Array:
    """The penalty around every `stride`-th clean input. A stride, unlike a prefix, takes some from each device."""
    threat = step.threat
    options: dict[str, Any] = {"eps": threat.eps}
    if threat.norm != "linf":
        options["norm"] = threat.norm
    if adversarial is not threat.x and "adversarial" in inspect.signature(penalty).parameters:
        options["adversarial"] = jax.lax.stop_gradient(adversarial[::stride])
    value = penalty(key, loss_fn, threat.x[::stride], step.y[::stride], **options)
    if (shape := getattr(value, "shape", None)) != ():
        raise ValueError(f"penalty must return a scalar array, got {type(value).__name__} of shape {shape}.")
    return value

"""What attacks maximise, per example, and what counts as a correct answer."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from robustlr._checks import is_concrete

Loss = Callable[[jax.Array, jax.Array], jax.Array]

_TINY = 1e-12


def logit_of(logits: jax.Array, classes: jax.Array) -> jax.Array:
    return jnp.sum(jnp.where(_marks(logits, classes), logits, 0), -1)


def without(logits: jax.Array, classes: jax.Array) -> jax.Array:
    """The logits with each example's entry for `classes` set to minus infinity."""
    return jnp.where(_marks(logits, classes), -jnp.inf, logits)


def negative_margin(logits: jax.Array, y: jax.Array) -> jax.Array:
    """The best wrong logit minus the true one. Unlike cross-entropy, it does not saturate."""
    return jnp.max(without(logits, y), -1) - logit_of(logits, y)


def dlr(logits: jax.Array, y: jax.Array) -> jax.Array:
    """The negative margin over z(1) - z(3), the gap between the first and third largest logits, if there are three."""
    if logits.shape[-1] < 3:
        return negative_margin(logits, y)
    first, _, third = _largest(logits, 3)
    return negative_margin(logits, y) / (first - third + _TINY)


def targeted_margin(logits: jax.Array, y: jax.Array, target: jax.Array) -> jax.Array:
    return logit_of(logits, target) - logit_of(logits, y)


def targeted_dlr(logits: jax.Array, y: jax.Array, target: jax.Array) -> jax.Array:
    """The targeted margin over z(1) - (z(3) + z(4)) / 2, if there are four logits."""
    if logits.shape[-1] < 4:
        return targeted_margin(logits, y, target)
    first, _, third, fourth = _largest(logits, 4)
    return targeted_margin(logits, y, target) / (first - (third + fourth) / 2 + _TINY)


def targeted_cross_entropy(logits: jax.Array, y: jax.Array, target: jax.Array) -> jax.Array:
    return -optax.softmax_cross_entropy_with_integer_labels(logits, target)


LOSSES: dict[str, Loss] = {
    "cross-entropy": optax.softmax_cross_entropy_with_integer_labels,
    "margin": negative_margin,
    "dlr": dlr,
}
TARGETED_LOSSES = {"cross-entropy": targeted_cross_entropy, "margin": targeted_margin, "dlr": targeted_dlr}


def is_correct(logits: jax.Array, y: jax.Array) -> jax.Array:
    """Non-finite logits are never correct."""
    return (jnp.argmax(logits, -1) == y) & jnp.isfinite(logits).all(-1)


def check_logits(logits: Any, examples: int) -> None:
    if not hasattr(logits, "shape"):
        raise TypeError(f"apply_fn must return only the logits, got a {type(logits).__name__}.")
    if len(logits.shape) != 2 or logits.shape[0] != examples or logits.shape[1] < 2:
        raise ValueError(f"apply_fn must return logits [{examples}, classes >= 2], got shape {logits.shape}.")


def check_labels(y: Any, examples: int, classes: int, name: str = "y") -> None:
    if y.shape != (examples,) or not jnp.issubdtype(y.dtype, jnp.integer):
        remedy = f" These look one-hot: pass {name}.argmax(-1)." if y.shape == (examples, classes) else ""
        raise ValueError(f"{name} must be {examples} integer labels, got {y.dtype} of shape {y.shape}.{remedy}")
    if is_concrete(y) and not 0 <= np.min(np.asarray(y)) <= np.max(np.asarray(y)) < classes:
        raise ValueError(f"{name} must be in 0..{classes - 1}, got labels from {y.min()} to {y.max()}.")


def _marks(logits: jax.Array, classes: jax.Array) -> jax.Array:
    return classes[:, None] == jnp.arange(logits.shape[-1])


def _largest(logits: jax.Array, count: int) -> list[jax.Array]:
    """The largest logits in order. Unlike `top_k`, this needs no sort, and no scatter in its derivative."""
    values = []
    for _ in range(count):
        index = jnp.argmax(logits, -1)
        values.append(logit_of(logits, index))
        logits = without(logits, index)
    return values

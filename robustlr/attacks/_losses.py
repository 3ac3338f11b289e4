"""What attacks maximise, per example, and what counts as a correct answer."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from robustlr._checks import is_concrete

Loss = Callable[[jax.Array, jax.Array], jax.Array]


def negative_margin(logits: jax.Array, y: jax.Array) -> jax.Array:
    """The best wrong logit minus the true one. Unlike cross-entropy, it does not saturate."""
    is_true = y[:, None] == jnp.arange(logits.shape[-1])
    return jnp.max(jnp.where(is_true, -jnp.inf, logits), -1) - jnp.sum(jnp.where(is_true, logits, 0), -1)


LOSSES: dict[str, Loss] = {"cross-entropy": optax.softmax_cross_entropy_with_integer_labels, "margin": negative_margin}


def is_correct(logits: jax.Array, y: jax.Array) -> jax.Array:
    """Non-finite logits are never correct."""
    return (jnp.argmax(logits, -1) == y) & jnp.isfinite(logits).all(-1)


def check_labels(y: jax.Array, logits_shape: tuple[int, ...], examples: int) -> None:
    if len(logits_shape) != 2 or logits_shape[0] != examples or logits_shape[1] < 2:
        raise ValueError(f"apply_fn must return logits [{examples}, classes >= 2], got shape {logits_shape}.")
    if y.shape != (examples,) or not jnp.issubdtype(y.dtype, jnp.integer):
        raise ValueError(f"y must be {examples} integer labels, got {y.dtype} of shape {y.shape}.")
    if is_concrete(y) and not 0 <= np.min(np.asarray(y)) <= np.max(np.asarray(y)) < logits_shape[1]:
        raise ValueError(f"y must be in 0..{logits_shape[1] - 1}, got labels from {y.min()} to {y.max()}.")

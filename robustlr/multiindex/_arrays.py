"""Checks on examples and features, and the steps on rows that the other modules share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from robustlr._checks import check_integer, is_concrete
from robustlr._linalg import precise, widen


def matrix(name: str, value: Any, axes: str) -> jax.Array:
    """`value` in floats, if it is a finite matrix that is not empty. `axes` names its sides."""
    if np.ndim(value) != 2 or not np.size(value):
        raise ValueError(f"{name} must have the shape [{axes}], with neither side 0; got {np.shape(value)}.")
    return _finite(name, value)


def examples(x: Any, y: Any) -> tuple[jax.Array, jax.Array]:
    x = matrix("x", x, "examples, d")
    if np.shape(y) != (len(x),):
        raise ValueError(f"y must hold one number for each row of x, in the shape ({len(x)},); got {np.shape(y)}.")
    return x, _finite("y", y).astype(x.dtype)


def check_widths(name: str, rows: jax.Array, other_name: str, other: jax.Array) -> None:
    if rows.shape[-1] != other.shape[-1]:
        raise ValueError(
            f"{name} and {other_name} must be equally wide, got {rows.shape[-1]} and {other.shape[-1]} columns. "
            "Each row is one vector of the input space."
        )


def check_k(k: int, d: int) -> None:
    check_integer("k", k)
    if k > d:
        raise ValueError(f"k, the number of directions, must be at most the inputs' dimension d = {d}; got {k}.")


def independent(directions: Any) -> jax.Array:
    """`directions` as a `[k, d]` matrix, if none lies in the span of the others."""
    directions = matrix("directions", directions, "k, d")
    check_k(*directions.shape)
    if is_concrete(least := jnp.linalg.svdvals(unit_rows(directions))[-1]) and least < 1e-5:
        raise ValueError("directions must be linearly independent. Leave out those that the others span.")
    return directions


def unit_rows(rows: jax.Array) -> jax.Array:
    """Each row over its norm. Zero rows stay zero."""
    largest = jnp.abs(rows).max(-1, keepdims=True)
    rows = rows / jnp.where(largest > 0, largest, 1)  # The squares of a decayed row would underflow.
    return rows / jnp.maximum(jnp.linalg.norm(rows, axis=-1, keepdims=True), 1)


@precise
def leading_direction(rows: jax.Array) -> jax.Array:
    """The top right singular vector, by power iteration from the longest row. It is exact at rank 1."""
    squares = jnp.sum(rows**2, -1)
    direction = unit_rows(rows[jnp.argmax(squares >= 0.99 * squares.max())])  # Or rounding would choose the sign.
    return jax.lax.fori_loop(0, 16, lambda _, v: unit_rows((rows @ v) @ rows), direction)


def centre_and_spread(values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each column's mean, and one deviation for all of them, which keeps balls round. It is never 0."""
    centre = values.mean(0)
    spread = jnp.sqrt(jnp.mean((values - centre) ** 2))
    return centre, jnp.where(spread > 0, spread, 1)


def standardized(values: jax.Array) -> jax.Array:
    centre, spread = centre_and_spread(values)
    return (values - centre) / spread


def _finite(name: str, value: Any) -> jax.Array:
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
        value = value.astype(float)  # JAX would wrap 64-bit integers around.
    array = widen(jnp.asarray(value))
    if is_concrete(finite := jnp.isfinite(array).all()) and not finite:
        raise ValueError(f"{name} must be finite, got NaN or infinity.")
    return array

"""Checks calibration data, and weighs the rows that they give a layer, which may be huge or not finite."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from robustlr._checks import is_concrete
from robustlr._compile import jit
from robustlr._linalg import widen
from robustlr._tree import PyTree, is_array

_USUAL_SHARE = 0.9  # The quantile of squared sizes that counts as usual.
_OUTLIER = 16  # A squared size is capped at this multiple of the usual one.


def calibration_inputs(calibration: Any, inputs: Sequence[Any]) -> tuple[Any, ...]:
    """The model's arguments with the calibration data in place."""
    if isinstance(calibration, tuple):
        if len(calibration) != len(inputs):
            raise ValueError(f"calibration must replace all {len(inputs)} inputs, got {len(calibration)}.")
        data = calibration
    elif is_array(calibration):
        shapes = [x.shape if is_array(x) else None for x in inputs]
        places = [i for i, shape in enumerate(shapes) if shape and shape[1:] == calibration.shape[1:]]
        if len(places) != 1 or not calibration.size:
            raise ValueError(
                f"calibration must be a batch like exactly one input, got shape {calibration.shape} for inputs "
                f"of shapes {shapes}. Pass a tuple to replace all inputs."
            )
        data = tuple(calibration if i == places[0] else x for i, x in enumerate(inputs))
    else:
        raise TypeError(f"calibration must be an array or a tuple of inputs, got {type(calibration).__name__}.")
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(data)):
        raise TypeError("calibration needs arrays for all inputs, got a shape. Pass them all as a tuple.")
    check_finite_inputs("calibration", data)
    return data


def check_finite_inputs(name: str, inputs: PyTree) -> None:
    for leaf in filter(is_array, jax.tree.leaves(inputs)):
        if is_concrete(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating) and not np.isfinite(leaf).all():
            raise ValueError(f"{name} must be finite, got NaN or infinity. Remove those examples.")


@jit
def row_weights(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A factor `[..., 1]` for each row of `x`, and the number of rows that are not finite.

    Usual rows share one factor, and outliers get less, so that no weighted row is longer than 1. The factor is 0 for a
    row that is zero or not finite.
    """
    squares = jnp.sum(jnp.square(widen(x)), -1, keepdims=True)
    finite = jnp.isfinite(squares)
    squares = jnp.where(finite, squares, 0)
    return jnp.where(squares > 0, jax.lax.rsqrt(jnp.maximum(squares, _cap(squares))), 0), jnp.sum(~finite)


def weighted(x: jax.Array, weights: jax.Array) -> jax.Array:
    """`x` times `weights`, in float32 or wider. A weight of 0 removes even NaN."""
    return jnp.where(weights > 0, widen(x) * weights, 0)


def effective_count(rows: jax.Array) -> jax.Array:
    """How many rows of equal length these are worth (Kish's effective sample size)."""
    squares = jnp.sum(jnp.square(rows), -1)
    shares = squares / jnp.maximum(squares.sum(), jnp.finfo(rows.dtype).tiny)
    return jnp.where(shares.any(), 1 / jnp.sum(jnp.square(shares)), 0)


def warn_of_nonfinite(counts: Mapping[str, jax.Array]) -> None:
    """Tells how many rows were left out, from their number for each kernel's path."""
    if is_concrete(counts) and (affected := [path for path, count in counts.items() if count]):
        worst = max(affected, key=lambda path: int(counts[path]))
        warnings.warn(
            f"calibration left out rows whose activations are not finite: {counts[worst]} at {worst!r}, and some at "
            f"{len(affected) - 1} other kernel(s). Look for an overflow, or for examples that are all padding.",
            RuntimeWarning,
            stacklevel=3,
        )


def capped(squares: jax.Array) -> jax.Array:
    """These squared sizes, with outliers brought down."""
    return jnp.minimum(squares, _cap(squares))


def _cap(squares: jax.Array) -> jax.Array:
    """The most that one of these squared sizes may count for. Zeros, as of padding, do not lower it."""
    ordered = jnp.sort(squares.ravel())
    above = jnp.ceil((1 - _USUAL_SHARE) * jnp.maximum(jnp.count_nonzero(ordered) - 1, 0)).astype(jnp.int32)
    return _OUTLIER * ordered[len(ordered) - 1 - above]

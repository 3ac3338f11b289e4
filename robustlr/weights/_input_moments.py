"""Estimates the second moments of a layer's inputs, even when rows are few, huge or not finite."""

import warnings
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from robustlr._checks import is_concrete
from robustlr._linalg import precise, widen

_USUAL_SHARE = 0.9  # The quantile of squared sizes that counts as usual.
_OUTLIER = 16  # A squared size is capped at this multiple of the usual one.
_LEAST_RIDGE, _MOST_RIDGE = 1e-2, 1e4  # As shares of the mean variance.
_ROUNDING = 1e-3  # This share of each variance is added, so that float32 rounding leaves eigenvalues positive.


@jax.jit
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


@jax.jit
@precise
def damped_root(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A lower triangular L with L L' = X' X + ridge I for the weighted rows X of `x`, and that ridge.

    The ridge keeps some weight on the directions that the rows missed. It follows the oracle approximating shrinkage
    of Chen, Wiesel, Eldar and Hero (2010), so it grows until the rows decide nothing when they are too few to tell
    their moment from a multiple of I. It is taken with outlying channels capped, which would otherwise set its scale.
    """
    rows = x.reshape(-1, x.shape[-1])
    moment = rows.T @ rows
    variances = jnp.diagonal(moment)
    capped = jnp.minimum(variances, _cap(variances))
    mean = jnp.where(capped.any(), capped.mean(), 1)
    scales = jnp.sqrt(capped / jnp.where(variances > 0, variances, 1) / mean)
    # With a mean variance of 1 the trace is the width. `power` is the trace of the square.
    width, power = float(len(moment)), jnp.sum(jnp.square(scales[:, None] * moment * scales))
    noise, signal = power + width**2, (effective_count(rows) + 1) * (power - width)
    share = jnp.where(signal > noise, noise / (signal - noise), _MOST_RIDGE)
    ridge = mean * jnp.clip(share, _LEAST_RIDGE, _MOST_RIDGE)
    return jnp.linalg.cholesky(moment + jnp.diag(ridge + _ROUNDING * variances)), ridge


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


def _cap(squares: jax.Array) -> jax.Array:
    """The most that one of these squared sizes may count for. Zeros, as of padding, do not lower it."""
    ordered = jnp.sort(squares.ravel())
    above = jnp.ceil((1 - _USUAL_SHARE) * jnp.maximum(jnp.count_nonzero(ordered) - 1, 0)).astype(jnp.int32)
    return _OUTLIER * ordered[len(ordered) - 1 - above]

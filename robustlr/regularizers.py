"""Penalties that make a model less sensitive to its input."""

import jax
import jax.numpy as jnp

from robustlr._linalg import fit_to, precise, widen

__all__ = ["spectral"]


@precise
def spectral(core: jax.Array, *, rank: jax.typing.ArrayLike | tuple[int, int] | None = None) -> jax.Array:
    """RobustDLRT's regulariser, R(S) = |S^T S - (|S|^2 / r) I| in the Frobenius norm.

    R^2 is r times the variance of the squared singular values, so R is zero exactly when the condition
    number is 1. There its gradient is defined as zero. A rectangular matrix uses its smaller Gram matrix.
    From Schotthöfer, Yang and Schnake (NeurIPS 2025).

    Args:
        core: A matrix `[p, q]`, or a Tucker core `[*window, p, q]`, which is unfolded by output channel.
        rank: The size of the active block of a padded core, one number or a pair; it may be traced.
            Entries outside that block are ignored.

    Returns:
        A scalar, in float32 or wider.
    """
    core = widen(core)
    if core.ndim < 2:
        raise ValueError(f"core must be a matrix or a convolution core, got shape {core.shape}.")
    p, q = core.shape[-2:]
    matrix = jnp.moveaxis(core, -2, 0).reshape(-1, q)  # Input-major, so that the active rows come first.
    if rank is None:
        return _gram_deviation(matrix if len(matrix) >= q else matrix.T)

    rank_in, columns = jnp.broadcast_to(jnp.asarray(rank), (2,))
    rows = rank_in * (len(matrix) // p)
    matrix = fit_to(matrix, (max(len(matrix), q), q))
    matrix = jnp.where((jnp.arange(len(matrix)) < rows)[:, None] & (jnp.arange(q) < columns), matrix, 0)
    # A wide active block lies inside the leading square, so it can be transposed in place.
    matrix = jnp.where(rows < columns, fit_to(matrix[:q].T, matrix.shape), matrix)
    return _gram_deviation(matrix, jnp.minimum(rows, columns))


@precise
def _gram_deviation(matrix: jax.Array, columns: jax.Array | None = None) -> jax.Array:
    """The distance of the Gram matrix of the first `columns` columns from a multiple of the identity."""
    size = matrix.shape[1]
    count = size if columns is None else columns
    gram = matrix.T @ matrix
    energy = jnp.trace(gram)
    # The shorter form |gram|^2 - energy^2 / count cancels catastrophically near the optimum.
    squared = jnp.sum(jnp.square(gram - jnp.diag(jnp.where(jnp.arange(size) < count, energy / count, 0))))
    at_optimum = squared <= jnp.square(1e-6 * energy)
    return jnp.where(at_optimum, 0, jnp.sqrt(jnp.where(at_optimum, 1, squared)))

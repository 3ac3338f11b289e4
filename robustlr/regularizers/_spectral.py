"""The penalty on the spread of a core's singular values."""

import jax
import jax.numpy as jnp

from robustlr._linalg import fit_to, precise, widen


def spectral(core: jax.Array, *, rank: jax.typing.ArrayLike | tuple[int, int] | None = None) -> jax.Array:
    """RobustDLRT's regulariser, R(S) = |S^T S - (|S|^2 / r) I| in the Frobenius norm, for a core of rank r.

    R^2 is r times the variance of the squared singular values, so R is zero exactly when the condition number is 1.
    There its gradient is defined as zero. A rectangular matrix uses its smaller Gram matrix.

    Args:
        core: A matrix `[p, q]`, or a Tucker core `[*window, p, q]`, which is unfolded by output channel.
        rank: The size of the active block of a padded core, one number or a pair; it may be traced.
            Entries outside that block are ignored.

    Returns:
        A scalar, in float32 or wider.

    Examples:
        >>> float(robustlr.regularizers.spectral(3 * jnp.eye(2)))
        0.0
        >>> round(float(robustlr.regularizers.spectral(jnp.diag(jnp.array([3.0, 1.0])))) ** 2, 3)  # 4^2 + 4^2
        32.0

    References:
        Schotthöfer, Yang and Schnake, "Dynamical Low-Rank Compression of Neural Networks with Robustness under
        Adversarial Attacks", NeurIPS 2025.
    """
    core = widen(core)
    if core.ndim < 2:
        raise ValueError(f"core must be a matrix or a convolution core, got shape {core.shape}.")
    p, q = core.shape[-2:]
    matrix = core.reshape(-1, q)
    if rank is None:
        smaller = matrix if len(matrix) >= q else matrix.T
        return gram_deviation(smaller, smaller.shape[1])

    rank_in, columns = jnp.broadcast_to(jnp.asarray(rank), (2,))
    matrix = jnp.where((jnp.arange(len(matrix)) % p < rank_in)[:, None] & (jnp.arange(q) < columns), matrix, 0)
    rows = rank_in * (len(matrix) // p)

    def wide(matrix: jax.Array) -> jax.Array:
        # With the active rows first, a wide block lies inside the leading square.
        rows_first = matrix.reshape(-1, p, q).swapaxes(0, 1).reshape(-1, q)
        return gram_deviation(fit_to(rows_first, (q, q)).T, rows)

    return jax.lax.cond(rows < columns, wide, lambda matrix: gram_deviation(matrix, columns), matrix)


@jax.custom_jvp
def gram_deviation(matrix: jax.Array, columns: jax.Array | int) -> jax.Array:
    """The distance of the Gram matrix of the first `columns` columns from a multiple of the identity."""
    return _value_and_gradient(matrix, columns)[0]


@gram_deviation.defjvp
def gram_deviation_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    value, gradient = _value_and_gradient(*primals)
    return value, jnp.sum(gradient * tangents[0])


@precise
def _value_and_gradient(matrix: jax.Array, columns: jax.Array | int) -> tuple[jax.Array, jax.Array]:
    """R = |D| and its gradient 2 A D / R, where D is the Gram matrix of A less its mean eigenvalue."""
    gram = matrix.T @ matrix
    energy = jnp.trace(gram)
    deviation = gram - jnp.diag(jnp.where(jnp.arange(len(gram)) < columns, energy / columns, 0))
    # The shorter form |gram|^2 - energy^2 / columns cancels catastrophically near the optimum.
    squared = jnp.sum(jnp.square(deviation))
    at_optimum = squared <= jnp.square(1e-6 * energy)
    norm = jnp.sqrt(jnp.where(at_optimum, 1, squared))
    return jnp.where(at_optimum, 0, norm), matrix @ jnp.where(at_optimum, 0, 2 * deviation / norm)

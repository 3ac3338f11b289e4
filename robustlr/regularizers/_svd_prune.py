"""The penalty that prepares a factorised kernel for pruning."""

import jax
import jax.numpy as jnp

from robustlr._checks import Scalar, check_number
from robustlr._linalg import precise
from robustlr.weights import Factors


@precise
def svd_prune(weight: Factors, *, orthogonality: Scalar = 1.0, sparsity: Scalar = 0.01) -> jax.Array:
    """SVDPrune's penalty, for factors that are all trained at once and then truncated.

    Write the kernel, unfolded by output channel, as L diag(s) V^T with unit columns in L. The penalty is
    `orthogonality` (|L^T L - I|^2 + |V^T V - I|^2) / r + `sparsity` sum(s) / |s|.

    Args:
        weight: A `LowRank` or `Tucker` whose capacity is its rank.
        orthogonality: The weight of the first term.
        sparsity: The weight of the second.

    Examples:
        >>> weight = robustlr.LowRank(jnp.eye(2), jnp.diag(jnp.array([4.0, 3.0])), jnp.eye(2))
        >>> round(float(robustlr.regularizers.svd_prune(weight, sparsity=1.0)), 3)  # (4 + 3) / 5
        1.4

    References:
        Yang et al., "Learning Low-rank Deep Neural Networks via Singular Vector Orthogonality Regularization and
        Singular Value Sparsification", 2020. The form and the default weights are our reconstruction, from the abstract
        and a third party's code.
    """
    if not isinstance(weight, Factors):
        raise TypeError(f"weight must be a LowRank or a Tucker, got {type(weight).__name__}.")
    check_number("orthogonality", orthogonality)
    check_number("sparsity", sparsity)
    rank = weight.S.shape[-1]
    gram = weight.S.reshape(-1, rank).T @ (weight.U.T @ weight.U @ weight.S).reshape(-1, rank)
    s = jnp.sqrt(jnp.diagonal(gram) + 1e-12)
    deviation = sum(jnp.sum((g - jnp.eye(rank)) ** 2) for g in (gram / s / s[:, None], weight.V.T @ weight.V))
    return orthogonality * deviation / rank + sparsity * s.sum() / jnp.linalg.norm(s)

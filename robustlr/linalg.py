"""FedSVD's step: new factors of the product B A, with orthonormal rows in A. Do not differentiate through it."""

import functools

import jax
import jax.numpy as jnp

from robustlr import _linalg
from robustlr._checks import check_integer

__all__ = ["randomized_refactorize", "refactorize"]


def refactorize(B: jax.Array, A: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The factors U S and V^T of the singular value decomposition of B A, which is never formed.

    With A^T = Q T and Z the right singular vectors of B T^T, they are B T^T Z and (Q Z)^T, at a cost of
    O((d_in + d_out) r^2). Nothing is divided by a singular value, so any B and A will do. The rows of a full-rank A
    keep their span, and each row's largest entry is positive.

    Args:
        B: `[..., d_out, r]`.
        A: `[..., r, d_in]`, with r at most d_in.

    Returns:
        `(B, A)` in the same shapes, in float32 or wider.

    Examples:
        >>> B, A = robustlr.linalg.refactorize(jnp.array([[2.0]]), jnp.array([[3.0, 4.0]]))
        >>> print(np.array(B).round(2), np.array(A).round(2))
        [[10.]] [[0.6 0.8]]

    References:
        Lee et al., "FedSVD: Adaptive Orthogonalization for Private Federated Learning with LoRA", NeurIPS 2025, arXiv
        2505.12805. The step is the paper's. The route through a QR decomposition is ours.
    """
    return jnp.vectorize(_refactorize, signature="(m,r),(r,n)->(m,r),(r,n)")(*_checked(B, A))


@_linalg.precise
def randomized_refactorize(
    key: jax.Array, B: jax.Array, A: jax.Array, *, iterations: int = 2, oversampling: int = 5
) -> tuple[jax.Array, jax.Array]:
    """`refactorize` by a randomised range finder, as in the FedSVD paper's ablation.

    As B A has rank r at most, the result is exact, and `refactorize` is always at least as fast. Where that rank is
    below r, the remaining rows of A are arbitrary.

    Args:
        key: A random key, for the probes.
        B: `[..., d_out, r]`.
        A: `[..., r, d_in]`, with r at most d_in.
        iterations: The number of power iterations. The paper tries 2 and 10.
        oversampling: How many probes to take beyond r. The paper does not state it.

    Returns:
        `(B, A)` in the same shapes, in float32 or wider.

    Examples:
        >>> B, A = jnp.array([[2.0]]), jnp.array([[3.0, 4.0]])
        >>> B, A = robustlr.linalg.randomized_refactorize(jax.random.key(0), B, A)
        >>> print(np.array(B).round(2), np.array(A).round(2))
        [[10.]] [[0.6 0.8]]

    References:
        Halko, Martinsson and Tropp, "Finding Structure with Randomness", 2011.
    """
    check_integer("iterations", iterations, low=0)
    check_integer("oversampling", oversampling, low=0)
    B, A = _checked(B, A)
    rank, d_in = A.shape[-2:]
    probes = jax.random.normal(key, (d_in, min(rank + oversampling, d_in)), A.dtype)

    @functools.partial(jnp.vectorize, signature="(m,r),(r,n)->(m,r),(r,n)")
    def one(B: jax.Array, A: jax.Array) -> tuple[jax.Array, jax.Array]:
        Y = _linalg.orthonormalize(B @ (A @ probes))
        for _ in range(iterations):
            Y = _linalg.orthonormalize(B @ (A @ _linalg.orthonormalize(A.T @ (B.T @ Y))))
        sketch = _linalg.fit_to((Y.T @ B) @ A, (max(Y.shape[1], rank), d_in))
        rows = _linalg.svd(sketch)[2][:rank]
        return _signed(B @ (A @ rows.T), rows)

    return one(B, A)


@_linalg.precise
def _refactorize(B: jax.Array, A: jax.Array) -> tuple[jax.Array, jax.Array]:
    Q = _linalg.orthonormalize(A.T)
    M = B @ (A @ Q)
    Z = jnp.where(jnp.any(M != 0), _linalg.mode_svd(M, -1)[0], jnp.eye(len(A), dtype=A.dtype))
    return _signed(M @ Z, (Q @ Z).T)


def _signed(B: jax.Array, A: jax.Array) -> tuple[jax.Array, jax.Array]:
    largest = jnp.take_along_axis(A, jnp.abs(A).argmax(1, keepdims=True), 1)
    return jnp.where(largest.T < 0, -B, B), jnp.where(largest < 0, -A, A)


def _checked(B: jax.Array, A: jax.Array) -> tuple[jax.Array, jax.Array]:
    B, A = _linalg.widen(B), _linalg.widen(A)
    if min(B.ndim, A.ndim) < 2 or B.shape[-1] != A.shape[-2] or A.shape[-2] > A.shape[-1]:
        raise ValueError(f"B must be [d_out, r] and A [r, d_in], with r at most d_in; got {B.shape} and {A.shape}.")
    dtype = jnp.result_type(B, A)
    return B.astype(dtype), A.astype(dtype)

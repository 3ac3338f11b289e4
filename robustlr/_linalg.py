"""QR and SVD steps on bases. None of them is meant to be differentiated."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.lax.linalg import SvdAlgorithm

from robustlr._sharding import inner
from robustlr._tree import varying_with

P = ParamSpec("P")
T = TypeVar("T")

_LARGEST_UNDIVIDED = 25  # Up to this size LAPACK's default SVD already uses QR iteration, and needs no check.
_MOST_PASSES = 16  # Dependent columns take about four.


def precise(fn: Callable[P, T]) -> Callable[P, T]:
    """Runs `fn` at the highest matmul precision. Accelerators' default rounding erodes orthonormality."""

    @functools.wraps(fn)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.default_matmul_precision("highest"):
            return fn(*args, **kwargs)

    return wrapped


def widen(x: jax.Array) -> jax.Array:
    """`x` in float32 or wider."""
    return jnp.asarray(x, jnp.promote_types(jnp.result_type(x), jnp.float32))


def fit_to(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Cuts or zero-pads the end of each axis."""
    padding = [(0, new - old, 0) for old, new in zip(x.shape, shape, strict=True)]
    return jax.lax.pad(x, jnp.zeros((), x.dtype), padding)


@precise
def orthonormalize(columns: jax.Array) -> jax.Array:
    """The Q factor of `columns` `[n, c]`, signed so that leading orthonormal columns come back unchanged.

    Householder QR stays orthonormal for zero or dependent columns. It needs all the rows on one device.
    """
    q, r = jnp.linalg.qr(widen(columns))
    return q * jnp.where(jnp.diagonal(r) < 0, -1, 1).astype(q.dtype)


@jax.jit
@precise
def orthonormal_basis(columns: jax.Array) -> jax.Array:
    """`orthonormalize` for columns whose rows may lie on several devices. Only `[c, c]` matrices cross between them.

    It is Cholesky QR, repeated with a shift until the columns are well conditioned. A column that depends on
    earlier ones gets noise somewhat above its rounding error, which grows into a direction of its own.
    """
    columns = widen(columns)
    identity, eps = jnp.eye(columns.shape[1], dtype=columns.dtype), jnp.finfo(columns.dtype).eps

    def improve(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        a, caution, passes = carry
        gram = inner(a, a)
        scales = jax.lax.rsqrt(jnp.where(jnp.diagonal(gram) == 0, 1, jnp.diagonal(gram)))
        gram *= scales[:, None] * scales
        skew = jnp.abs(gram - identity).sum(0).max()
        shift = jnp.where(skew > 0.5, caution * eps * (1 + skew), 0)
        root = jax.lax.linalg.cholesky(gram + shift * identity, symmetrize_input=False)
        change = jax.lax.linalg.triangular_solve(root, identity, left_side=True, lower=True).T
        sound = jnp.isfinite(change).all()  # If not, rounding outweighed the shift.
        change = jnp.where(sound, change, identity)
        dependence = shift * jnp.sum(change**2, 0)  # Between 0 and 1.
        a = (a * scales + 128 * eps * dependence * _noise(a.shape, passes).astype(a.dtype)) @ change
        return a, jnp.where(sound, caution, 16 * caution), jnp.where(skew > 0.5, passes - 1, 0)

    largest = jnp.abs(columns).max(0)
    counters = varying_with((jnp.asarray(16, columns.dtype), jnp.int32(_MOST_PASSES)), columns)
    start = columns / jnp.where(largest == 0, 1, largest), *counters
    return jax.lax.while_loop(lambda carry: carry[2] > 0, improve, start)[0]


def _noise(shape: tuple[int, ...], seed: jax.Array) -> jax.Array:
    """Columns of about unit length, hashed from each entry's place. A random key would take longer to compile."""
    rows, columns = (jax.lax.broadcasted_iota(jnp.uint32, shape, axis) for axis in (0, 1))
    bits = rows + jnp.uint32(0x9E3779B9) * (columns + shape[1] * seed.astype(jnp.uint32))
    for factor in (0x85EBCA6B, 0xC2B2AE35, 0x85EBCA6B):
        bits = (bits ^ bits >> 15) * jnp.uint32(factor)
    return (bits.astype(jnp.float32) / 2.0**32 - 0.5) * (12 / shape[0]) ** 0.5


def resize_basis(basis: jax.Array, columns: int) -> jax.Array:
    """Drops the last columns of an orthonormal basis, or completes it with new ones."""
    resized = fit_to(basis, (basis.shape[0], columns))
    return orthonormal_basis(resized) if columns > basis.shape[1] else resized


@precise
def svd(matrix: jax.Array) -> tuple[jax.Array, ...]:
    """The thin decomposition `left, values, right_t`, reliable even when many singular values are almost equal.

    LAPACK's default method sometimes gives NaN or wrong vectors for such matrices, which the regulariser, a clamp and
    an orthogonal start all produce. So on a CPU we check the result, and use the slower QR iteration if it is wrong.
    A GPU's vectors of larger matrices are orthonormal only within 3e-4, so there we correct them.
    """
    if min(matrix.shape) <= _LARGEST_UNDIVIDED:  # A GPU's error is then about 1e-5.
        return _thin_svd(matrix)
    return jax.lax.platform_dependent(matrix, cpu=_checked_svd, cuda=_corrected_svd, default=_thin_svd)


def _thin_svd(matrix: jax.Array, algorithm: SvdAlgorithm | None = None) -> tuple[jax.Array, ...]:
    return tuple(jax.lax.linalg.svd(matrix, full_matrices=False, algorithm=algorithm))


def _corrected_svd(matrix: jax.Array) -> tuple[jax.Array, ...]:
    """One step of Newton and Schulz squares each side's distance from orthonormal."""
    left, values, right_t = _thin_svd(matrix)
    return 1.5 * left - 0.5 * left @ (left.T @ left), values, 1.5 * right_t - 0.5 * (right_t @ right_t.T) @ right_t


def _checked_svd(matrix: jax.Array) -> tuple[jax.Array, ...]:
    left, values, right_t = factors = _thin_svd(matrix)
    errors = jnp.stack([left.T @ left, right_t @ right_t.T]) - jnp.eye(len(values), dtype=matrix.dtype)
    sound = jnp.all(jnp.abs(errors) < jnp.finfo(matrix.dtype).eps ** 0.5)  # Not `max`, which may skip a NaN.
    again = ~sound & jnp.isfinite(matrix).all()
    return jax.lax.cond(again, lambda: _thin_svd(matrix, SvdAlgorithm.QR), lambda: factors)


@precise
def mode_svd(tensor: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    """Singular vectors `[n, n]` and values `[n]` of `tensor` unfolded along an axis of length n."""
    n = tensor.shape[axis]
    tall = jnp.moveaxis(widen(tensor), axis, -1).reshape(-1, n)
    # The triangular factor has the same values and right vectors, and spares forming the long left ones.
    square = jnp.linalg.qr(tall, mode="r") if len(tall) > n else fit_to(tall, (n, n))
    _, values, vectors_t = svd(square)
    return vectors_t.T, values


@precise
def project(core: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
    """left^T core right, over the last two axes."""
    return jnp.einsum("ip,...io,oq->...pq", left, core, right)

"""The singular directions of all the cores, by the route that suits the device."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from robustlr._linalg import fit_to, mode_svd, orthonormalize, precise, svd, widen
from robustlr.weights import Factors, LowRank


class Spectrum(NamedTuple):
    """A core's singular vectors on each side, and both sides' singular values as `[2, c]`."""

    left: jax.Array
    right: jax.Array
    values: jax.Array


def spectra(weights: Sequence[Factors]) -> list[Spectrum]:
    return jax.lax.platform_dependent(weights, cuda=_by_gram_matrices, default=_by_svd)


def _by_svd(weights: Sequence[Factors]) -> list[Spectrum]:
    return list(map(_decompose, weights))


@jax.jit
@precise
def _decompose(weight: Factors) -> Spectrum:
    if isinstance(weight, LowRank):
        left, values, right_t = svd(weight.S)
        return _paired((left, values), (right_t.T, values))
    return _paired(mode_svd(weight.S, -2), mode_svd(weight.S, -1))


@precise
def _by_gram_matrices(weights: Sequence[Factors]) -> list[Spectrum]:
    """A GPU takes milliseconds for each SVD, and less for a whole batch of eigenproblems of one size.

    A Gram matrix blurs directions under about 3e-4 of the largest. The values are the core's true lengths along the
    vectors, so a truncation still discards no more than its tolerance.
    """
    by_size = collections.defaultdict(list)
    for index, weight in enumerate(weights):
        for axis in (-1,) if isinstance(weight, LowRank) else (-2, -1):
            by_size[weight.S.shape[axis]].append((index, axis))
    vectors: dict[tuple[int, int], jax.Array] = {}
    for sides in by_size.values():
        grams = jnp.stack([_gram(weights[index].S, axis) for index, axis in sides])
        vectors |= dict(zip(sides, jnp.linalg.eigh(grams)[1], strict=True))
    return [_measured(weight, vectors.get((index, -2)), vectors[index, -1]) for index, weight in enumerate(weights)]


def _unfolded(core: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    """A matrix with this axis last and entries within 1, whose squares stay in range, and its scale."""
    scale = jnp.maximum(jnp.abs(widen(core)).max(), jnp.finfo(jnp.float32).tiny)
    return jnp.moveaxis(core / scale, axis, -1).reshape(-1, core.shape[axis]), scale


@jax.jit(static_argnums=1)
def _gram(core: jax.Array, axis: int) -> jax.Array:
    rows = jnp.nan_to_num(_unfolded(core, axis)[0])
    return rows.T @ rows


@jax.jit
def _measured(weight: Factors, left: jax.Array | None, right: jax.Array) -> Spectrum:
    def ordered(vectors: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
        rows, scale = _unfolded(weight.S, axis)
        lengths = scale * jnp.linalg.norm(rows @ vectors, axis=0)
        order = jnp.argsort(lengths, descending=True)
        return vectors[:, order], lengths[order]

    right, values = ordered(right, -1)
    if left is None:  # Where values are equal, a matrix's own left eigenvectors would not pair with the right ones.
        return _paired((orthonormalize(_unfolded(weight.S, -1)[0] @ right), values), (right, values))
    return _paired(ordered(left, -2), (right, values))


def _paired(left: tuple[jax.Array, jax.Array], right: tuple[jax.Array, jax.Array]) -> Spectrum:
    longer = (max(len(left[1]), len(right[1])),)
    return Spectrum(left[0], right[0], jnp.stack([fit_to(left[1], longer), fit_to(right[1], longer)]))

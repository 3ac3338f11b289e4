"""The singular directions of all the cores, by the route that suits the device."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from robustlr._linalg import fit_to, mode_svd, orthonormalize, precise, svd, widen
from robustlr.optim._groups import in_groups
from robustlr.optim._state import Weights
from robustlr.weights import Factors, LowRank


class Spectrum(NamedTuple):
    """A core's singular vectors on each side, and both sides' singular values as `[2, c]`."""

    left: jax.Array
    right: jax.Array
    values: jax.Array


def spectra(weights: Weights) -> dict[str, Spectrum]:
    cores = {path: type(w)(None, w.S, None) for path, w in weights.items()}  # type: ignore[arg-type]
    return jax.lax.platform_dependent(cores, cuda=_by_gram_matrices, default=_by_svd)


def _by_svd(weights: Weights) -> dict[str, Spectrum]:
    return in_groups(_decompose, weights, in_turn=True)


@jax.jit
@precise
def _decompose(weight: Factors) -> Spectrum:
    if isinstance(weight, LowRank):
        left, values, right_t = svd(weight.S)
        return _paired((left, values), (right_t.T, values))
    return _paired(mode_svd(weight.S, -2), mode_svd(weight.S, -1))


@precise
def _by_gram_matrices(weights: Weights) -> dict[str, Spectrum]:
    """A GPU takes milliseconds for each SVD, and less for a whole batch of eigenproblems of one size.

    A Gram matrix blurs directions under about 3e-4 of the largest. The values are the core's true lengths along the
    vectors, so a truncation still discards no more than its tolerance.
    """
    grams = {f"{path}/{axis}": gram for path, own in in_groups(_grams, weights).items() for axis, gram in own.items()}
    vectors = in_groups(lambda gram: jnp.linalg.eigh(gram)[1], grams)
    lefts, rights = ({path: vectors.get(f"{path}/{axis}") for path in weights} for axis in (-2, -1))
    return in_groups(_measured, weights, lefts, rights)


def _unfolded(core: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    """A matrix with this axis last and entries within 1, whose squares stay in range, and its scale."""
    scale = jnp.maximum(jnp.abs(widen(core)).max(), jnp.finfo(jnp.float32).tiny)
    return jnp.moveaxis(core / scale, axis, -1).reshape(-1, core.shape[axis]), scale


def _grams(weight: Factors) -> dict[int, jax.Array]:
    axes = (-1,) if isinstance(weight, LowRank) else (-2, -1)
    return {axis: (rows := jnp.nan_to_num(_unfolded(weight.S, axis)[0])).T @ rows for axis in axes}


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

"""The two basis steps of dynamical low-rank training, at static shapes.

Ranks are traced `[2]` arrays. All columns of a basis stay orthonormal, and a core stays exactly zero outside
its active block. Weights and their ranks come by path, and those of a joined stack have leading axes of layers.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from robustlr._linalg import fit_to, orthonormal_basis, orthonormalize, precise, project
from robustlr._sharding import inner
from robustlr._tree import layer_shape, one_layer
from robustlr.optim._groups import concatenated, divided, in_groups
from robustlr.optim._spectra import spectra
from robustlr.optim._state import Limits, Weights
from robustlr.weights import Factors, Layout, layout_of

_BISECTIONS = 40
_LEAST_SHARE = 1e-20  # A floor for empty directions, so that the costliest of them is dropped first.


class Rotation(NamedTuple):
    """A change of both bases, U <- U left and V <- V right, and the ranks kept after it."""

    left: jax.Array
    right: jax.Array
    ranks: jax.Array


def mask(core: jax.Array, ranks: jax.Array) -> jax.Array:
    """`core` with zeros outside its active block."""
    ranks = jnp.expand_dims(ranks, range(ranks.ndim - 1, core.ndim))
    rows, columns = (jax.lax.broadcasted_iota(ranks.dtype, core.shape, core.ndim - axis) for axis in (2, 1))
    return jnp.where((rows < ranks[..., 0]) & (columns < ranks[..., 1]), core, 0)


@precise
def augment(
    weights: Weights, gradients: Weights, ranks: Mapping[str, jax.Array]
) -> tuple[Weights, dict[str, jax.Array]]:
    """Doubles each rank, as far as the capacity allows, by adding the basis gradient's span.

    The kernels are unchanged. So are the first r columns of each basis, up to rounding, so that optimizer
    moments need no transport. The cost is O(n c^2).
    """

    def bases(of: Weights) -> dict[str, jax.Array]:
        return {f"{path}/{side}": getattr(of[path], side) for path in weights for side in "UV"}

    sides = {f"{path}/{side}": ranks[path][..., index] for path in weights for index, side in enumerate("UV")}
    extended = in_groups(_extended, bases(weights), bases(gradients), sides, may_be_split=True)
    changes = {path: Rotation(extended[f"{path}/U"][1], extended[f"{path}/V"][1], ranks[path]) for path in weights}
    cores = in_groups(_rotated, {path: w.S for path, w in weights.items()}, changes)
    return {
        path: dataclasses.replace(w, U=extended[f"{path}/U"][0], S=cores[path], V=extended[f"{path}/V"][0])
        for path, w in weights.items()
    }, {path: jnp.minimum(2 * ranks[path], np.array(w.S.shape[-2:], np.int32)) for path, w in weights.items()}


@jax.jit
@precise
def _extended(basis: jax.Array, directions: jax.Array, rank: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The new basis, and the old one's coordinates in it."""
    column = jnp.arange(basis.shape[1])
    new = jnp.where(column < 2 * rank, jnp.take(directions, column - rank, axis=1, mode="clip"), 0)
    extended = orthonormal_basis(jnp.where(column < rank, basis, new))
    return extended, inner(basis, extended)


def plan_truncation(
    weights: Weights,
    ranks: Mapping[str, jax.Array],
    limits: Mapping[str, Limits],
    tolerance: jax.Array,
    budget: jax.Array | None,
) -> dict[str, Rotation]:
    """Each core's singular directions, and how many to keep.

    A side keeps the fewest directions whose discarded tail is below `tolerance` times the core's norm. Under
    a `budget`, more go until it is met: those that hold the least of their core's energy for each parameter.
    """
    found = spectra(weights)
    shapes = {path: layer_shape(path, weights[path]) for path in sorted(weights)}
    longest = max(spectrum.values.shape[-1] for spectrum in found.values())
    values, now, bounds = concatenated(
        {
            path: (fit_to(found[path].values, (*shape, 2, longest)), ranks[path], limits[path])
            for path, shape in shapes.items()
        }
    )
    needed = jnp.sum(relative_tails(values) >= tolerance, axis=-1, dtype=jnp.int32)
    kept = jnp.minimum(jnp.maximum(needed, bounds.min_rank), jnp.minimum(now, bounds.max_rank))
    if budget is not None:
        layouts = {path: layout_of(one_layer(path, weights[path])) for path in shapes}
        rows = [layouts[path] for path, shape in shapes.items() for _ in range(math.prod(shape))]
        kept = allocate(rows, values, bounds.min_rank, kept, budget)
    return {path: Rotation(found[path].left, found[path].right, own) for path, own in divided(kept, shapes).items()}


def aligned(rotation: Rotation) -> Rotation:
    """The same truncation, with the kept columns of each basis turned back towards those that they replace.

    Singular vectors change sign, order and mixture from one cycle to the next, while their span hardly moves. With
    P[:r, :r]^T = Q T, the columns P[:, :r] Q have that span and the triangular leading block T^T, which is then close
    to the identity. So the factors change as little as the kernel does, and can be averaged.
    """
    left, right, ranks = rotation
    return Rotation(_turned_back(left, ranks[0]), _turned_back(right, ranks[1]), ranks)


@jax.jit
@precise
def _turned_back(vectors: jax.Array, rank: jax.Array) -> jax.Array:
    def among_first(size: int) -> jax.Array:
        kept = jnp.arange(size) < rank
        block = jnp.where(kept[:, None] & kept, vectors[:size, :size].T, jnp.eye(size, dtype=vectors.dtype))
        return vectors.at[:, :size].set(vectors[:, :size] @ orthonormalize(block))

    # The rank is usually within half the capacity, where the QR costs an eighth.
    half = (len(vectors) + 1) // 2
    return jax.lax.cond(rank <= half, lambda: among_first(half), lambda: among_first(len(vectors)))


def allocate(
    layouts: Sequence[Layout], values: jax.Array, lowest: jax.Array, highest: jax.Array, budget: jax.Array
) -> jax.Array:
    """The ranks `[weights, 2]` within `budget`, from singular `values` `[weights, 2, c]`.

    One tolerance for all would leave a wide layer with a flat spectrum whole, and cut narrow ones to nothing.
    """
    scaled = values / jnp.where(values[..., :1] > 0, values[..., :1], 1)
    shares = jnp.square(scaled) / jnp.maximum(jnp.sum(jnp.square(scaled), -1, keepdims=True), 1)
    channels = np.array([(layout.n_in, layout.n_out) for layout in layouts], np.float32)
    taps = np.array([math.prod(layout.window) for layout in layouts], np.float32)
    worth = jnp.log(jnp.maximum(shares, _LEAST_SHARE)) - jnp.log(_costs(channels, taps, highest, values.shape[-1]))

    def ranks_at(price: jax.Array) -> jax.Array:
        return jnp.minimum(jnp.maximum(jnp.sum(worth >= price, axis=-1, dtype=jnp.int32), lowest), highest)

    def halve(_: int, bounds: jax.Array) -> jax.Array:
        middle = bounds.mean()
        ranks = ranks_at(middle).astype(jnp.float32)
        fits = jnp.sum((channels * ranks).sum(1) + taps * ranks.prod(1)) <= budget
        return jnp.where(fits, bounds.at[1].set(middle), bounds.at[0].set(middle))

    return ranks_at(jax.lax.fori_loop(0, _BISECTIONS, halve, jnp.stack([worth.min() - 1, worth.max() + 1]))[1])


def _costs(channels: np.ndarray, taps: np.ndarray, ranks: jax.Array, count: int) -> jax.Array:
    """What each direction adds, `[weights, 2, count]` parameters, as both sides grow towards `ranks` in proportion."""
    place = jnp.arange(count) + 0.5
    of_matrices = channels.sum(1)[:, None, None] + 2 * place
    of_convolutions = channels[..., None] + (taps[:, None] * ranks[:, ::-1] / ranks)[..., None] * place
    return jnp.where(taps[:, None, None] > 1, of_convolutions, of_matrices)


def relative_tails(values: jax.Array) -> jax.Array:
    """Entry j is |values[j:]| / |values|, summed from the small end; -1 throughout if all are zero."""
    largest = values[..., :1]
    scaled = values / jnp.where(largest > 0, largest, 1)
    tails = jnp.sqrt(jax.lax.cumsum(jnp.square(scaled), axis=values.ndim - 1, reverse=True))
    return jnp.where(largest > 0, tails / jnp.maximum(tails[..., :1], 1), -1)


@jax.jit
@precise
def reorthonormalize(weight: Factors) -> Factors:
    """The same kernel on orthonormal bases. The core keeps its active block."""
    U, V = orthonormal_basis(weight.U), orthonormal_basis(weight.V)
    return dataclasses.replace(
        weight, U=U, S=project(weight.S, jnp.tril(inner(weight.U, U)), jnp.tril(inner(weight.V, V))), V=V
    )


@precise
def rotate(weights: Weights, rotations: Mapping[str, Rotation]) -> Weights:
    cores = in_groups(_rotated, {path: w.S for path, w in weights.items()}, rotations)
    return {
        path: dataclasses.replace(w, U=w.U @ rotations[path].left, S=cores[path], V=w.V @ rotations[path].right)
        for path, w in weights.items()
    }


@jax.jit
@precise
def _rotated(core: jax.Array, rotation: Rotation) -> jax.Array:
    return mask(project(core, rotation.left, rotation.right), rotation.ranks)

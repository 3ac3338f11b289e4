"""The two basis steps of dynamical low-rank training, at static shapes.

Ranks are traced `[2]` arrays. All columns of a basis stay orthonormal, and a core stays exactly zero outside
its active block.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from robustlr._linalg import fit_to, orthonormal_basis, orthonormalize, precise, project
from robustlr._sharding import inner
from robustlr.optim._spectra import spectra
from robustlr.optim._state import Limits, Weights
from robustlr.weights import Factors, Layout, count_parameters, layout_of

_BISECTIONS = 40
_LEAST_SHARE = 1e-20  # A floor for empty directions, so that the costliest of them is dropped first.


class Rotation(NamedTuple):
    """A change of both bases, U <- U left and V <- V right, and the ranks kept after it."""

    left: jax.Array
    right: jax.Array
    ranks: jax.Array


def mask(core: jax.Array, ranks: jax.Array) -> jax.Array:
    """`core` with zeros outside its active block."""
    rows, columns = core.shape[-2:]
    return jnp.where((jnp.arange(rows) < ranks[0])[:, None] & (jnp.arange(columns) < ranks[1]), core, 0)


@jax.jit
@precise
def augment(weight: Factors, gradient: Factors, ranks: jax.Array) -> tuple[Factors, jax.Array]:
    """Doubles each rank, as far as the capacity allows, by adding the basis gradient's span.

    The kernel is unchanged. So are the first r columns of each basis, up to rounding, so that optimizer
    moments need no transport. The cost is O(n c^2).
    """

    def extend(basis: jax.Array, directions: jax.Array, rank: jax.Array) -> jax.Array:
        column = jnp.arange(basis.shape[1])
        new = jnp.where(column < 2 * rank, jnp.roll(directions, rank, axis=1), 0)
        return orthonormal_basis(jnp.where(column < rank, basis, new))

    U, V = extend(weight.U, gradient.U, ranks[0]), extend(weight.V, gradient.V, ranks[1])
    S = mask(project(weight.S, inner(weight.U, U), inner(weight.V, V)), ranks)
    capacity = jnp.array(S.shape[-2:], ranks.dtype)
    return dataclasses.replace(weight, U=U, S=S, V=V), jnp.minimum(2 * ranks, capacity)


def plan_truncation(
    weights: Weights,
    ranks: dict[str, jax.Array],
    limits: dict[str, Limits],
    tolerance: jax.Array,
    budget: jax.Array | None,
) -> dict[str, Rotation]:
    """Each core's singular directions, and how many to keep.

    A side keeps the fewest directions whose discarded tail is below `tolerance` times the core's norm. Under
    a `budget`, more go until it is met: those that hold the least of their core's energy for each parameter.
    """
    paths = sorted(weights)
    lefts, rights, by_weight = zip(*spectra([weights[path] for path in paths]), strict=True)
    longest = max(values.shape[1] for values in by_weight)
    values = jnp.stack([fit_to(values, (2, longest)) for values in by_weight])
    lowest = jnp.stack([limits[path].min_rank for path in paths])
    highest = jnp.stack([jnp.minimum(ranks[path], limits[path].max_rank) for path in paths])
    needed = jnp.sum(relative_tails(values) >= tolerance, axis=-1, dtype=jnp.int32)
    kept = jnp.minimum(jnp.maximum(needed, lowest), highest)
    if budget is not None:
        kept = allocate([layout_of(weights[path]) for path in paths], values, lowest, kept, budget)
    return dict(zip(paths, map(Rotation, lefts, rights, kept), strict=True))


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
    costs = jnp.stack([_costs(layout, most, values.shape[-1]) for layout, most in zip(layouts, highest, strict=True)])
    worth = jnp.log(jnp.maximum(shares, _LEAST_SHARE)) - jnp.log(costs)

    def ranks_at(price: jax.Array) -> jax.Array:
        return jnp.minimum(jnp.maximum(jnp.sum(worth >= price, axis=-1, dtype=jnp.int32), lowest), highest)

    def halve(_: int, bounds: jax.Array) -> jax.Array:
        middle = bounds.mean()
        fits = sum(map(count_parameters, layouts, *ranks_at(middle).astype(jnp.float32).T)) <= budget
        return jnp.where(fits, bounds.at[1].set(middle), bounds.at[0].set(middle))

    return ranks_at(jax.lax.fori_loop(0, _BISECTIONS, halve, jnp.stack([worth.min() - 1, worth.max() + 1]))[1])


def _costs(layout: Layout, ranks: jax.Array, count: int) -> jax.Array:
    """The parameters that each direction adds, `[2, count]`, as both sides grow towards `ranks` in proportion."""
    place = jnp.arange(count) + 0.5
    if not layout.window:
        return jnp.broadcast_to(layout.n_in + layout.n_out + 2 * place, (2, count))
    across = math.prod(layout.window) * (ranks[::-1] / ranks)[:, None] * place
    return jnp.array([[layout.n_in], [layout.n_out]]) + across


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


@jax.jit
@precise
def rotate(weight: Factors, rotation: Rotation) -> Factors:
    left, right, ranks = rotation
    S = mask(project(weight.S, left, right), ranks)
    return dataclasses.replace(weight, U=weight.U @ left, S=S, V=weight.V @ right)

"""Draws a Poisson batch of rows or of people, in the order in which microbatches take it."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from robustlr._checks import check_integer, is_concrete
from robustlr._linalg import widen
from robustlr._tree import PyTree


class Shares(NamedTuple):
    """What some rows are to their people. A person's rows are neighbours.

    Attributes:
        owner: A number that the rows of one person share.
        weight: One over the number of that person's rows.
        last: Whether no row of that person follows.
    """

    owner: jax.Array
    weight: jax.Array
    last: jax.Array


class Batch(NamedTuple):
    """Its vectors are as long as `rows`, and their first `size` entries are the batch.

    Attributes:
        places: Where each row is in `rows`.
        widths: The longest row from there on.
        population: The number of rows, or of people, that it was drawn from.
        shares: None where each row stands alone.
    """

    places: jax.Array
    widths: jax.Array
    size: jax.Array
    population: jax.Array
    shares: Shares | None = None


def poisson_batch(
    key: jax.Array, data: PyTree, rows: jax.Array, rate: float, lengths: jax.Array | None, people: jax.Array | None
) -> Batch:
    """Each row, or each person, joins with the probability `rate`. The longest come first."""
    count, places = len(jax.tree.leaves(data)[0]), jnp.arange(len(rows), dtype=jnp.int32)
    real = (rows >= 0) & (rows < count)
    real &= _firsts(rows, real, count) == places
    # A float32 uniform would round the probability up; this rounds it down.
    threshold = jnp.floor(widen(jnp.asarray(rate)) * 2.0**32).astype(jnp.uint32)
    drawn = real & ((jax.random.bits(key, rows.shape, jnp.uint32) < threshold) | (rate >= 1))
    widths = jnp.zeros_like(rows) if lengths is None else jnp.asarray(lengths, jnp.int32)[rows]
    if people is not None:
        return _of_people(_checked_people(people, count)[rows], real, drawn, widths)
    if lengths is None:
        return Batch(jnp.nonzero(drawn, size=len(rows))[0], widths, drawn.sum(), jnp.sum(rows >= 0))
    descending, order = jax.lax.sort((jnp.where(drawn, -widths, 1), places), num_keys=1)
    return Batch(order, -descending, drawn.sum(), jnp.sum(rows >= 0))


def _of_people(people: jax.Array, real: jax.Array, drawn: jax.Array, widths: jax.Array) -> Batch:
    """A person is known by the place of their first row, and that row's draw decides for all."""
    size = len(people)
    places = jnp.arange(size, dtype=jnp.int32)
    owners = _firsts(jnp.searchsorted(jnp.sort(people), people), real, size)
    drawn = real & drawn[owners]
    sizes = jnp.zeros_like(owners).at[owners].add(1, mode="drop")
    longest = jnp.zeros_like(widths).at[owners].max(widths, mode="drop")
    descending, owner, order = jax.lax.sort((jnp.where(drawn, -longest[owners], 1), owners, places), num_keys=2)
    last = jnp.append(owner[1:] != owner[:-1], True)
    shares = Shares(owner, 1 / jnp.maximum(sizes[owner], 1), last)
    return Batch(order, -descending, drawn.sum(), jnp.count_nonzero(sizes), shares)


def _firsts(values: jax.Array, real: jax.Array, count: int) -> jax.Array:
    """The place of the first real entry with each one's value, which is below `count`. Past the end for the others."""
    places, slots = jnp.arange(len(values), dtype=jnp.int32), jnp.where(real, values, count)
    return jnp.full(count + 1, len(values), jnp.int32).at[slots].min(jnp.where(real, places, len(values)))[slots]


def checked_rows(data: PyTree, rows: jax.Array | None) -> jax.Array:
    counts = {x.shape[0] if x.ndim else 0 for x in jax.tree.leaves(data)}
    if len(counts) != 1 or not (count := min(counts)):
        raise ValueError(f"data must be arrays with one number of rows, at least 1; got {sorted(counts)}.")
    if rows is None:
        return jnp.arange(count, dtype=jnp.int32)
    if jnp.ndim(rows) != 1 or not jnp.size(rows) or not jnp.issubdtype(jnp.asarray(rows).dtype, jnp.integer):
        raise ValueError(f"rows must be a vector of indices, and not empty; got the shape {jnp.shape(rows)}.")
    if is_concrete(rows):
        real = [row for row in jax.device_get(rows) if row >= 0]
        if not real or max(real) >= count or len(set(real)) < len(real):
            raise ValueError(f"rows must hold distinct indices below {count}, and at least one.")
    return jnp.asarray(rows, jnp.int32)


def _checked_people(people: jax.Array, count: int) -> jax.Array:
    given = people if isinstance(people, jax.Array) else np.asarray(people)
    remedy = "numpy.unique(names, return_inverse=True)[1] numbers them."
    if given.shape != (count,) or given.dtype.kind not in "iu":
        raise ValueError(
            f"people must hold a whole number for each of the {count} rows of data, got {given.dtype} of shape "
            f"{given.shape}. {remedy}"
        )
    if isinstance(given, np.ndarray) and (given != given.astype(np.int32)).any():  # JAX would merge some.
        raise ValueError(f"people must fit 32 bits, got numbers from {given.min()} to {given.max()}. {remedy}")
    return jnp.asarray(given)


def microbatch_shapes(
    data: PyTree, microbatch: int | Mapping[int, int], lengths: jax.Array | None
) -> list[tuple[int | None, int]]:
    """Pairs of a width and a number of rows, the widest first."""
    if isinstance(microbatch, Mapping) == (lengths is None):
        raise ValueError("Pass lengths together with a mapping from widths to rows as microbatch, or neither.")
    if not isinstance(microbatch, Mapping):
        check_integer("microbatch", microbatch)
        return [(None, microbatch)]
    for number in (*microbatch, *microbatch.values()):
        check_integer("microbatch", number)
    widest = max((x.shape[-1] for x in jax.tree.leaves(data) if x.ndim > 1), default=1)
    if max(microbatch, default=0) < widest:
        raise ValueError(f"microbatch needs a width that holds the data's {widest}; got {sorted(microbatch)}.")
    return sorted(microbatch.items(), reverse=True)

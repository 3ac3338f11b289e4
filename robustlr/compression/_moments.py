"""The second moments of each kernel's inputs, and of the gradients at its outputs, from one backward pass.

Each kernel is replaced by a weight that carries zero `Moments`. The backward rule of its product returns the batch's
moments as their cotangent, so autodiff adds them up over every use, and scans slice them along with the layers.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from robustlr._compile import jit
from robustlr._linalg import precise, widen
from robustlr._tree import PyTree, named_leaves, replace_leaves
from robustlr.compression._batches import Batch
from robustlr.compression._signals import Signal
from robustlr.weights import Layout, Site, Structured, Usage, capped, effective_count

_WIDEST = 2**14  # A wider side keeps only the diagonal of its moment, as do the rows of a table.
_WIDEST_BLOCK = 2**10
_ENTRIES_AT_ONCE = 2**28  # Moments that take more than this are collected in several passes.
_UNREACHED = 1e-12  # Stands in for the size of a gradient that is zero, so that the inputs still count.
_ONE_TOKEN = 10  # From this `_gain` on, the model reads hardly more than one token.


class Moments(NamedTuple):
    """One kernel's share of the Fisher matrix, as `total` times a Kronecker product of unit trace.

    Each use adds a product of its own. Their sum is fitted by one that has the same partial traces.

    Attributes:
        inputs, outputs: A and G over channels, up to their scale. An input counts by the size of its gradient.
            Either may be a diagonal.
        taps: The moment over a window's positions. With one, its trace takes the place of `total`.
        counts: How many rows each side is worth.
        rows: The input rows that reached the loss, or none if a few have nearly all the gradient; and all of them.
        nonfinite: The input rows that were left out as not finite.
    """

    inputs: jax.Array
    outputs: jax.Array
    taps: jax.Array
    total: jax.Array
    counts: jax.Array
    rows: jax.Array
    nonfinite: jax.Array


def in_groups(usages: Mapping[str, Usage]) -> Iterator[dict[str, Usage]]:
    """The kernels whose moments are collected together. A stack is never divided."""
    group: dict[str, Usage] = {}
    entries, stack = 0, None
    for path, usage in usages.items():
        size = sum(map(math.prod, _shapes(usage)))
        if group and entries + size > _ENTRIES_AT_ONCE and (usage.stack is None or usage.stack != stack):
            yield group
            group, entries = {}, 0
        group[path], entries, stack = usage, entries + size, usage.stack
    yield group


def collect(
    key: jax.Array,
    signal: Signal,
    params: PyTree,
    batches: Sequence[Batch],
    usages: Mapping[str, Usage],
    advance: Callable[[int], object],
) -> dict[str, Moments]:
    """The moments of these kernels, summed over the batches. `params` has their stacks sliced."""

    def zeros() -> dict[str, Moments]:
        dtypes = {path: jnp.promote_types(usage.dtype, jnp.float32) for path, usage in usages.items()}
        return {path: Moments(*(jnp.zeros(s, dtypes[path]) for s in _shapes(u))) for path, u in usages.items()}

    @functools.partial(jit, donate_argnums=0)
    def add(sums: dict[str, Moments], key: jax.Array, model: Batch, batch: Batch) -> dict[str, Moments]:
        leaves = named_leaves(model.inputs)

        def loss(moments: dict[str, Moments]) -> jax.Array:
            tapped = {path: _Tapped(leaves[path], moments[path], usages[path].layout) for path in usages}
            return signal.loss(key, replace_leaves(model.inputs, tapped), batch.inputs)

        return jax.tree.map(jnp.add, sums, jax.grad(loss)(zeros()))

    sums = jit(zeros)()
    for index, batch in enumerate(batches):
        sums = jax.block_until_ready(add(sums, jax.random.fold_in(key, index), Batch.of(params), batch))
        advance(len(usages))
    return sums


def _shapes(usage: Usage) -> list[tuple[int, ...]]:
    n_in, n_out, taps = usage.layout.n_in, usage.layout.n_out, math.prod(usage.layout.window)
    inputs = (n_in,) if usage.is_table or n_in > _WIDEST else (n_in, n_in)
    return [inputs, (n_out,) if n_out > _WIDEST else (n_out, n_out), (taps, taps), (), (2,), (2,), ()]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Tapped(Structured):
    parameter: jax.Array
    moments: Moments
    layout: Layout = dataclasses.field(metadata={"static": True})

    def dense(self) -> jax.Array:
        return self.parameter

    def _apply(self, site: Site, x: jax.Array) -> jax.Array:
        y = site.apply(x, site.layout.to_standard(self.parameter))
        return _tap(site, site.layout != self.layout, y, x, self.moments)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _tap(site: Site, transposed: bool, y: jax.Array, x: jax.Array, zeros: Moments) -> jax.Array:
    return y


@precise
def _backward(site: Site, transposed: bool, saved: tuple[jax.Array, Moments], g: jax.Array) -> tuple[Any, ...]:
    x, zeros = saved
    like_x, like_g = (zeros.outputs, zeros.inputs) if transposed else (zeros.inputs, zeros.outputs)
    gradients, taps, nonfinite = _tamed(g), zeros.taps, zeros.nonfinite
    gain = 1.0 if site.geometry else _gain(g)
    relevance = _relevance(site, x, gradients)
    used = jnp.count_nonzero(relevance)
    if site.lookup:
        of_x, count = like_x.at[x.ravel()].add(relevance.ravel() ** 2 / used, mode="drop"), used
    else:
        nonfinite += jnp.sum(~jnp.isfinite(x).all(-1))
        rows = _tamed(jnp.where(relevance > 0, x, 0)) * relevance
        rows /= jnp.sqrt(jnp.maximum(rows.any(-1).sum(), 1)).astype(rows.dtype)
        of_x, count = _moment(rows, like_x), effective_count(rows)
    of_g = gain * _moment(gradients, like_g)
    size_x, size_g = (moment.sum() if moment.ndim == 1 else jnp.trace(moment) for moment in (of_x, of_g))
    size_g = jnp.where(size_g > 0, size_g, _UNREACHED)
    if site.layout.window:
        patches = site.patches(rows).reshape(-1, len(taps), x.shape[-1])
        taps = jnp.einsum("rsc,rtc->st", patches, patches) * (size_g * relevance.size / len(patches))
    sides = [(of_x * size_g, count), (of_g * size_x, effective_count(gradients))]
    (inputs, outputs), counts = zip(*(sides[::-1] if transposed else sides), strict=True)
    read = jnp.stack([jnp.where(gain < _ONE_TOKEN, used, 0), relevance.size])
    found = Moments(inputs, outputs, taps, size_x * size_g, jnp.stack(counts), read, nonfinite)
    return g, None, jax.tree.map(lambda new, zero: new.astype(zero.dtype), found, zeros)


_tap.defvjp(lambda site, transposed, y, x, zeros: (y, (x, zeros)), _backward)


def _relevance(site: Site, x: jax.Array, g: jax.Array) -> jax.Array:
    """A factor `[..., 1]` for each row of `x`: the size of its gradient, beside the usual one.

    So padding counts for nothing, nor do rows that a router sent elsewhere. A convolution's rows count alike, but for
    whole examples without a gradient. If no row has one, they all count.
    """
    if site.geometry is None:
        sizes = jnp.sum(jnp.square(g), -1, keepdims=True)
    else:
        sizes = jnp.broadcast_to(g.any(range(1, g.ndim), keepdims=True), (*x.shape[:-1], 1)).astype(g.dtype)
    return jnp.where(sizes.any(), jnp.sqrt(sizes / (sizes.sum() / jnp.count_nonzero(sizes))), 1)


def _tamed(x: jax.Array) -> jax.Array:
    """`x` in float32 or wider, with outlying rows shortened and those that are not finite set to zero."""
    squares = _squares(x)
    return jnp.where(squares > 0, widen(x) * jnp.sqrt(capped(squares) / jnp.where(squares > 0, squares, 1)), 0)


def _gain(g: jax.Array) -> jax.Array:
    """The factor that gives tamed gradients their size again, but for that of outlying examples.

    A class token is an outlier in every example, and may rightly have most of the kernel's worth.
    """
    squares = _squares(g)
    tamed = capped(squares).sum()
    return jnp.where(tamed > 0, capped(squares.sum(range(1, g.ndim))).sum() / tamed, 1)


def _squares(x: jax.Array) -> jax.Array:
    squares = jnp.sum(jnp.square(widen(x)), -1, keepdims=True)
    return jnp.where(jnp.isfinite(squares), squares, 0)


def _moment(x: jax.Array, like: jax.Array) -> jax.Array:
    rows = x.reshape(-1, x.shape[-1])
    return jnp.sum(jnp.square(rows), 0) if like.ndim == 1 else _gram(rows)


def _gram(rows: jax.Array) -> jax.Array:
    """`rows.T @ rows`. XLA does not use its symmetry, so a wide one is put together from three blocks of four."""
    if (width := rows.shape[1]) <= _WIDEST_BLOCK:
        return rows.T @ rows
    left, right = rows[:, : width // 2], rows[:, width // 2 :]
    corner = left.T @ right
    return jnp.block([[_gram(left), corner], [corner.T, _gram(right)]])

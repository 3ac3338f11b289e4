"""Factorised kernels in their cheapest form for inference, which needs no orthonormal bases."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from robustlr._linalg import precise
from robustlr._tree import PyTree, replace_leaves
from robustlr.weights._convolution import Geometry
from robustlr.weights._layout import Layout, Shape
from robustlr.weights._lowrank import Factors, factors_in, layout_of
from robustlr.weights._site import Site
from robustlr.weights._structured import Structured, apart, is_structured
from robustlr.weights._usages import Costs, Folds, Usage, kernels


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Folded(Structured):
    """A kernel in three steps: a product with `first`, the layer's own operation with `core`, and one with `last`.

    Their shapes are `[n_in, a]`, `[*window, a, b]` and `[b, n_out]`. `first` or `last` is None once it has been
    multiplied into the core.
    """

    first: jax.Array | None
    core: jax.Array
    last: jax.Array | None
    layout: Layout = dataclasses.field(metadata={"static": True})
    dtype: str = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @precise
    def dense(self) -> jax.Array:
        kernel = self.core if self.first is None else self.first @ self.core
        return self.layout.from_standard(kernel if self.last is None else kernel @ self.last).astype(self.dtype)

    def _apply(self, site: Site, x: jax.Array) -> jax.Array:
        first, core, last = self.first, self.core, self.last
        if site.layout != self.layout:  # A tied matrix, transposed.
            first, core, last = (None if part is None else part.T for part in (last, core, first))  # type: ignore[assignment]
        mixing = dataclasses.replace(site, lookup=None)
        if site.geometry is not None:
            # Mix channels by 1 x 1 convolutions, so that runtimes keep one order of axes and can fuse what follows.
            ones = (1,) * len(site.geometry.window)
            mixing = dataclasses.replace(site, geometry=Geometry(ones, ones, ((0, 0),) * len(ones), ones, ones, 1))
        y = site.apply(x if first is None else mixing.apply(x, first), core)
        return y if last is None else mixing.apply(y, last)


def fold(params: PyTree, usages: Sequence[Usage]) -> PyTree:
    """Compact `params` with each core folded into its bases where that saves multiply-adds and adds no parameters.

    A matrix becomes two factors, or dense if that is no larger.
    """
    by_path, params = kernels(usages), apart(params)
    return replace_leaves(params, {p: _folded(w, by_path[p]) for p, w in factors_in(params).items()}, is_structured)


def folded_costs(weight: Factors, usage: Usage) -> Costs:
    """Those that `fold` leaves a kernel with."""
    return usage.costs(*weight.S.shape[-2:], folds=_folds(weight, usage))


@precise
def _folded(weight: Factors, usage: Usage) -> Any:
    if all(folds := _folds(weight, usage)):
        return weight.dense()
    core = weight.U @ weight.S if folds[0] else weight.S @ weight.V.T if folds[1] else weight.S
    first, last = None if folds[0] else weight.U, None if folds[1] else weight.V.T
    return Folded(first, core, last, layout_of(weight), str(usage.dtype))


def _folds(weight: Factors, usage: Usage) -> Folds:
    """The cheapest form. All slices of a stack must have the same form."""
    choices = (True, True), (True, False), (False, True), (False, False)
    costs = {choice: usage.costs(*weight.S.shape[-2:], folds=choice) for choice in choices}
    if not layout_of(weight).window:
        return True, usage.stack is None and costs[True, True].parameters <= costs[True, False].parameters
    if usage.stack is not None:
        return False, False
    no_larger = (choice for choice in choices if costs[choice].parameters <= costs[False, False].parameters)
    return min(no_larger, key=costs.__getitem__)

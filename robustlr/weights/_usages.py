"""Finds out, from shapes alone, how a model uses each of its parameters."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from robustlr._checks import check_not_a_module
from robustlr._tree import PyTree, is_array, named_leaves, over_arrays
from robustlr.weights._layout import Layout, Shape
from robustlr.weights._rewriter import SLICED, intercept
from robustlr.weights._site import Site
from robustlr.weights._structured import densify, slice_path, sliced

_OBSTACLES = {
    "scan": "a scan carries it, or slices it after it was rearranged",
    "gather": "it is indexed in another way than by the whole rows of a matrix",
    "dot_general": "it is the input of another kernel, or a product is batched along several of its axes",
    "while": "a while loop changes it, or uses it under vmap",
    "cond": "it is used inside a conditional",
}


Folds = tuple[bool, bool]  # Whether the input basis, and the output basis, are multiplied into the core.


class Costs(NamedTuple):
    multiply_adds: Any
    parameters: Any


@dataclasses.dataclass
class Usage:
    """Everything that a model does with one parameter."""

    path: str
    shape: Shape
    dtype: Any
    sites: list[Site] = dataclasses.field(default_factory=list)
    positions: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # `Site.positions`, for each site.
    other_uses: list[str] = dataclasses.field(default_factory=list)  # Names of primitives.
    stack: str | None = None  # The path of the array, if this is one layer of it.
    last_call: int = 0  # It orders the parameters by their last use.

    @property
    def whole(self) -> str:
        """The path of the array that the model declared."""
        return self.path if self.stack is None else self.stack

    @property
    def slicing(self) -> tuple[int, ...]:
        """The axes of that array along which its kernels are taken, in turn."""
        return self.sites[0].slicing if self.sites else ()

    @property
    def is_table(self) -> bool:
        return any(site.lookup for site in self.sites)

    @property
    def in_while(self) -> bool:
        return any(site.in_while for site in self.sites)

    @property
    def calls(self) -> int:
        """How often one call of the model applies it."""
        return sum(site.repeats for site in self.sites)

    @property
    def is_used(self) -> bool:
        return bool(self.sites or self.other_uses)

    @property
    def is_kernel(self) -> bool:
        """False for vectors, and for biases and position tables of any shape."""
        if self.sites:
            return len(self.layout.shape) > 1
        uses = set(self.other_uses) - {"scan", SLICED}
        shape = self.shape[1:] if uses and uses != set(self.other_uses) else self.shape  # One layer of a stack.
        return sum(n > 1 for n in shape) > 1 and not (uses and uses <= {"add", "broadcast_in_dim"})

    @property
    def layout(self) -> Layout:
        """That of its first use. A table's rows are its inputs, however else it is used."""
        return min(self.sites, key=lambda site: not site.lookup).layout if self.sites else Layout.standard(self.shape)

    @property
    def multiply_adds(self) -> int:
        """The cost of all its uses as a dense kernel. Looking a row up is free."""
        uses = zip(self.sites, self.positions, strict=True)
        return sum(after * math.prod(site.layout.shape) for site, (_, after) in uses if not site.lookup)

    def costs(self, rank_in: Any, rank_out: Any, *, folds: Folds = (False, False)) -> Costs:
        """Those of its factors at these ranks, which may be arrays."""
        layout = self.layout
        first, last = 0 if folds[0] else layout.n_in * rank_in, 0 if folds[1] else rank_out * layout.n_out
        sides = (layout.n_in if folds[0] else rank_in) * (layout.n_out if folds[1] else rank_out)
        core, work = math.prod(layout.window) * sides, 0
        for site, (before, after) in zip(self.sites, self.positions, strict=True):
            if site.lookup:  # It reads rows of the first factor that is left.
                work += after * (last if folds[0] else core + last)
            else:  # Tucker's input basis acts before the stride, so on every input position.
                work += (before if layout.window else after) * first + after * (core + last)
        return Costs(work, first + core + last)

    @property
    def obstacle(self) -> str | None:
        """Why the kernel cannot be factorised at any rank."""
        if uses := [use for use in self.other_uses if use != SLICED]:
            return _OBSTACLES.get(uses[0], f"`{uses[0]}` needs it as a dense array")
        if not self.sites:
            return "the model does not use it"
        if any(site.geometry is not None and site.geometry.groups > 1 for site in self.sites):
            return "it is a grouped convolution"
        if any(
            self.layout not in (site.layout, site.transposed) or site.slicing != self.slicing for site in self.sites
        ):
            return "it is multiplied along different axes in different places"
        if self.other_uses and not 2 <= len(self.layout.shape) < len(self.shape):
            return "it is sliced into something other than kernels"
        return None


def kernels(usages: Sequence[Usage]) -> dict[str, Usage]:
    """The kernels by path. A stack that could be factorised gives one for each of its slices."""
    found = []
    for usage in (usage for usage in usages if usage.is_kernel):
        if usage.obstacle or SLICED not in usage.other_uses:
            found.append(usage)
            continue
        shape, lengths = usage.layout.shape, list(usage.shape)
        leading = tuple(map(lengths.pop, usage.slicing))
        count = math.prod(leading)
        sites = [dataclasses.replace(site, repeats=site.repeats // count) for site in usage.sites]
        positions = [(before // count, after // count) for before, after in usage.positions]
        paths = (functools.reduce(slice_path, index, usage.path) for index in np.ndindex(leading))
        found += [Usage(path, shape, usage.dtype, sites, positions, [], usage.path, usage.last_call) for path in paths]
    return {usage.path: usage for usage in found}


def unstack(params: PyTree, usages: Iterable[Usage]) -> PyTree:
    """`params`, or their shapes, in which each of these kernels is a leaf of its own."""
    return sliced(params, {usage.stack: usage.slicing for usage in usages if usage.stack is not None})


def survey(apply_fn: Callable[..., Any], params: PyTree, inputs: Sequence[Any]) -> list[Usage]:
    """The usage of every array in `params`, in the order of first use; unused ones come last."""
    check_not_a_module(params)
    shapes = over_arrays(lambda fn: functools.partial(jax.eval_shape, fn), _dense_arrays, params)
    unseen = {path: Usage(path, leaf.shape, leaf.dtype) for path, leaf in shapes.items()}
    seen: dict[str, Usage] = {}
    calls = itertools.count()

    def usage(path: str) -> Usage:
        if path not in seen:
            seen[path] = dataclasses.replace(unseen.pop(path), last_call=next(calls))
        return seen[path]

    def on_site(site: Site, x: jax.Array, weight: Any) -> None:
        if site.path is not None:
            usage(site.path).sites.append(site)
            usage(site.path).positions.append(site.positions(x))
            usage(site.path).last_call = next(calls)

    def trace(params: PyTree, *inputs: Any) -> None:
        watched = intercept(
            apply_fn, on_site, on_other_use=lambda path, primitive: usage(path).other_uses.append(primitive)
        )
        watched(densify(params), *inputs)

    over_arrays(lambda fn: functools.partial(jax.eval_shape, fn), trace, params, *inputs)
    return [*seen.values(), *unseen.values()]


def _dense_arrays(params: PyTree) -> dict[str, jax.Array]:
    return {path: leaf for path, leaf in named_leaves(densify(params)).items() if is_array(leaf)}

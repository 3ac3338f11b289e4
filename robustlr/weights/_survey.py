"""Finds out, from shapes alone, how a model uses each of its parameters."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from robustlr._checks import check_not_a_module
from robustlr._tree import PyTree, is_array, named_leaves, over_arrays
from robustlr.weights._layout import Layout, Shape
from robustlr.weights._rewriter import intercept
from robustlr.weights._site import Site
from robustlr.weights._structured import densify

_OBSTACLES = {
    "scan": "it is stacked or carried by a scan",
    "gather": "it is an embedding table",
    "dot_general": "it is a factor of a batched product, or the input of another kernel",
    "while": "it is used inside a while loop",
    "cond": "it is used inside a conditional",
}


@dataclasses.dataclass
class Usage:
    """Everything that a model does with one parameter."""

    path: str
    shape: Shape
    dtype: Any
    sites: list[Site] = dataclasses.field(default_factory=list)
    positions: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # In and out, for each site.
    other_uses: list[str] = dataclasses.field(default_factory=list)  # Names of primitives.

    @property
    def is_used(self) -> bool:
        return bool(self.sites or self.other_uses)

    @property
    def is_kernel(self) -> bool:
        """False for vectors, and for biases and position tables of any shape."""
        if self.sites:
            return len(self.shape) > 1
        uses = set(self.other_uses) - {"scan"}
        shape = self.shape[1:] if uses and "scan" in self.other_uses else self.shape  # One layer of a stack.
        return sum(n > 1 for n in shape) > 1 and not (uses and uses <= {"add", "broadcast_in_dim"})

    @property
    def layout(self) -> Layout:
        return self.sites[0].layout if self.sites else Layout.standard(self.shape)

    @property
    def obstacle(self) -> str | None:
        """Why the kernel cannot be factorised at any rank."""
        if self.other_uses:
            return _OBSTACLES.get(self.other_uses[0], f"`{self.other_uses[0]}` needs it as a dense array")
        if not self.sites:
            return "the model does not use it"
        if any(site.geometry is not None and site.geometry.groups > 1 for site in self.sites):
            return "it is a grouped convolution"
        if any(self.layout not in (site.layout, site.transposed) for site in self.sites):
            return "it is multiplied along different axes in different places"
        return None


def survey(apply_fn: Callable[..., Any], params: PyTree, inputs: Sequence[Any]) -> list[Usage]:
    """The usage of every array in `params`, in the order of first use; unused ones come last."""
    check_not_a_module(params)
    shapes = over_arrays(lambda fn: functools.partial(jax.eval_shape, fn), _dense_arrays, params)
    unseen = {path: Usage(path, leaf.shape, leaf.dtype) for path, leaf in shapes.items()}
    seen: dict[str, Usage] = {}

    def usage(path: str) -> Usage:
        return seen[path] if path in seen else seen.setdefault(path, unseen.pop(path))

    def on_site(site: Site, x: jax.Array, weight: Any) -> None:
        if site.path is not None:
            usage(site.path).sites.append(site)
            usage(site.path).positions.append(site.positions(x))

    def trace(params: PyTree, *inputs: Any) -> None:
        watched = intercept(
            apply_fn, on_site, on_other_use=lambda path, primitive: usage(path).other_uses.append(primitive)
        )
        watched(densify(params), *inputs)

    over_arrays(lambda fn: functools.partial(jax.eval_shape, fn), trace, params, *inputs)
    return [*seen.values(), *unseen.values()]


def _dense_arrays(params: PyTree) -> dict[str, jax.Array]:
    return {path: leaf for path, leaf in named_leaves(densify(params)).items() if is_array(leaf)}

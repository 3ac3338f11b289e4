"""Pairs each kernel with its bias as one matrix. It uses shapes alone, because an optimizer never sees the model."""

import collections
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from robustlr._linalg import widen
from robustlr._tree import PyTree, layer_paths, named_leaves, stored_leaves

Mask = PyTree | Callable[[PyTree], PyTree] | None


@dataclasses.dataclass(frozen=True)
class Block:
    """A kernel and its bias as one matrix `[n_in + 1, n_out]`. The last row is the bias, or zero if there is none."""

    kernel: str
    bias: str | None
    n_in: int
    n_out: int

    def matrix(self, leaves: Mapping[str, jax.Array]) -> jax.Array:
        kernel = widen(leaves[self.kernel]).reshape(self.n_in, self.n_out)
        bias = jnp.zeros_like(kernel[0]) if self.bias is None else widen(leaves[self.bias])
        return jnp.concatenate([kernel, bias.reshape(1, self.n_out)])

    def leaves(self, matrix: jax.Array, like: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        parts = {self.kernel: matrix[:-1]} | ({} if self.bias is None else {self.bias: matrix[-1]})
        return {path: part.reshape(like[path].shape).astype(like[path].dtype) for path, part in parts.items()}


def find_blocks(params: PyTree) -> dict[str, Block]:
    """Each array of two or more axes is a kernel. If its only sibling has its outputs' shape, that is its bias."""
    shapes = {path: jnp.shape(leaf) for path, leaf in named_leaves(params).items()}
    families = collections.defaultdict(list)
    for path in shapes:
        families[path.rpartition("/")[0]].append(path)
    blocks = {}
    for family in families.values():
        bias, kernel = (choose(family, key=lambda path: len(shapes[path])) for choose in (min, max))
        axes = len(shapes[bias])
        if len(family) == 2 and 0 < axes < len(shapes[kernel]) and shapes[kernel][-axes:] == shapes[bias]:
            blocks[kernel] = Block(kernel, bias, math.prod(shapes[kernel][:-axes]), math.prod(shapes[bias]))
        else:
            kernels = (path for path in family if len(shapes[path]) > 1 and all(shapes[path]))
            blocks |= {path: Block(path, None, math.prod(shapes[path][:-1]), shapes[path][-1]) for path in kernels}
    return blocks


def masked_paths(mask: Mask, params: PyTree, among: Mapping[str, Any]) -> list[str]:
    """Those of the paths `among` where an Optax-style mask is true. None is true everywhere."""
    flags = True if mask is None else mask(params) if callable(mask) else mask
    try:
        spread = jax.tree.map(lambda flag, part: jax.tree.map(lambda _: flag, part), flags, params)
    except ValueError:
        raise ValueError("mask must be booleans in the structure of params, or a function that gives them.") from None
    if not all(isinstance(flag, bool) for flag in jax.tree.leaves(spread)):
        raise TypeError(f"mask must hold Python booleans, or be a function of params that gives them; got {mask!r}.")
    leaves = stored_leaves(params)
    marked = (
        layer for path, flag in stored_leaves(spread).items() if flag for layer in layer_paths(path, leaves[path])
    )
    if not (paths := [path for path in marked if path in among]):
        raise ValueError(f"mask matches nothing. It must be true for some of {list(among)}.")
    return paths

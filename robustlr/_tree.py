"""Names for the leaves of a pytree, and tracing of trees that mix arrays with other values."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

PyTree = Any
IsLeaf = Callable[[Any], bool] | None

# The attributes under which NNX variables and Linen's partitioning boxes keep their contents.
_BOXES = (jax.tree_util.GetAttrKey("value"), jax.tree_util.GetAttrKey("raw_value"))


def path_name(path: jax.tree_util.KeyPath) -> str:
    """A name such as `layer1/0/conv1/kernel`, the same whether or not Flax has boxed the leaf."""
    return jax.tree_util.keystr(tuple(key for key in path if key not in _BOXES), simple=True, separator="/")


def named_leaves(tree: PyTree, is_leaf: IsLeaf = None) -> dict[str, Any]:
    pairs = jax.tree.leaves_with_path(tree, is_leaf=is_leaf)
    named = {path_name(path): leaf for path, leaf in pairs}
    if len(named) < len(pairs):
        names = [path_name(path) for path, _ in pairs]
        raise ValueError(f"Two leaves have the path {max(names, key=names.count)!r}. Rename one of them.")
    return named


def replace_leaves(tree: PyTree, leaves: dict[str, Any], is_leaf: IsLeaf = None) -> PyTree:
    return jax.tree.map_with_path(lambda path, leaf: leaves.get(path_name(path), leaf), tree, is_leaf=is_leaf)


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)


def over_arrays(transform: Callable[..., Any], fn: Callable[..., Any], *args: PyTree) -> Any:
    """`transform(fn)(*args)`, with only the array leaves traced: flags and strings stay as they are."""
    leaves, treedef = jax.tree.flatten(args)

    def call(*arrays: jax.Array) -> Any:
        traced = iter(arrays)
        return fn(*jax.tree.unflatten(treedef, [next(traced) if is_array(leaf) else leaf for leaf in leaves]))

    return transform(call)(*filter(is_array, leaves))


def varying_with(tree: PyTree, *others: PyTree) -> PyTree:
    """`tree`, typed under `shard_map` as differing among devices wherever `others` do.

    A loop's carry needs that, and so do parameters whose gradient must not be summed over the devices.
    """
    zero = sum(jnp.zeros_like(leaf, jnp.int32, ()) for leaf in jax.tree.leaves(others))
    return jax.tree.map(lambda leaf: leaf + jnp.asarray(zero, jnp.result_type(leaf)), tree)


def is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)

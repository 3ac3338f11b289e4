"""Names for the leaves of a pytree, and tracing of trees that mix arrays with other values.

A path with a part `*`, such as `blocks/kernel/*/U`, names an array with a leading axis of layers. It also answers to
the paths of its slices, `blocks/kernel/0/U` and so on.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

PyTree = Any
IsLeaf = Callable[[Any], bool] | None

EVERY_LAYER = "*"

# The attributes under which NNX variables and Linen's partitioning boxes keep their contents.
_BOXES = (jax.tree_util.GetAttrKey("value"), jax.tree_util.GetAttrKey("raw_value"))


def path_name(path: jax.tree_util.KeyPath) -> str:
    """A name such as `layer1/0/conv1/kernel`, the same whether or not Flax has boxed the leaf."""
    return jax.tree_util.keystr(tuple(key for key in path if key not in _BOXES), simple=True, separator="/")


def stored_leaves(tree: PyTree, is_leaf: IsLeaf = None) -> dict[str, Any]:
    """The leaves by path, as they are."""
    pairs = jax.tree.leaves_with_path(tree, is_leaf=is_leaf)
    named = {path_name(path): leaf for path, leaf in pairs}
    if len(named) < len(pairs):
        names = [path_name(path) for path, _ in pairs]
        raise ValueError(f"Two leaves have the path {max(names, key=names.count)!r}. Rename one of them.")
    return named


def named_leaves(tree: PyTree, is_leaf: IsLeaf = None) -> dict[str, Any]:
    """The leaves by path, with an entry for each layer."""
    return by_layer(stored_leaves(tree, is_leaf))


def replace_leaves(tree: PyTree, leaves: Mapping[str, Any], is_leaf: IsLeaf = None) -> PyTree:
    """`leaves` may have the paths of either kind."""

    def replaced(path: str, leaf: Any) -> Any:
        if path in leaves or leaves.keys().isdisjoint(layer_paths(path, leaf)):
            return leaves.get(path, leaf)
        layers = [replaced(_indexed(path, index), layer) for index, layer in enumerate(unstacked(leaf))]
        return stacked(layers)

    return jax.tree.map_with_path(lambda path, leaf: replaced(path_name(path), leaf), tree, is_leaf=is_leaf)


def layer_axes(path: str) -> int:
    """How many leading axes of layers the arrays at `path` have."""
    return path.split("/").count(EVERY_LAYER)


def layer_shape(path: str, node: PyTree) -> tuple[int, ...]:
    """The lengths of those axes."""
    return next((x.shape[: layer_axes(path)] for x in jax.tree.leaves(node) if is_array(x)), ())


def layer_paths(path: str, node: PyTree) -> list[str]:
    return [functools.reduce(_indexed, index, path) for index in np.ndindex(layer_shape(path, node))]


def paths_and_layers(named: Mapping[str, Any]) -> set[str]:
    """Every path that these nodes answer to."""
    return {*named, *(layer for path, node in named.items() for layer in layer_paths(path, node))}


def by_layer(named: Mapping[str, Any]) -> dict[str, Any]:
    layers: dict[str, Any] = {}
    for path, node in named.items():
        if layer_shape(path, node):
            layers |= by_layer({_indexed(path, index): layer for index, layer in enumerate(unstacked(node))})
        else:
            layers[path] = node
    return layers


def _indexed(path: str, index: int) -> str:
    parts = path.split("/")
    parts[parts.index(EVERY_LAYER)] = str(index)
    return "/".join(parts)


def unstacked(tree: PyTree) -> list[PyTree]:
    """The slices of a tree of arrays or shapes along their leading axis."""

    def slices(x: Any) -> list[Any]:
        if not isinstance(x, jax.ShapeDtypeStruct):
            return list(jnp.unstack(x) if isinstance(x, jax.Array) else x)
        return [x.update(shape=x.shape[1:], sharding=_respecified(x.sharding, lambda spec: spec[1:]))] * x.shape[0]

    leaves, treedef = jax.tree.flatten(tree)
    return [jax.tree.unflatten(treedef, layer) for layer in zip(*map(slices, leaves), strict=True)]


def stacked(trees: Sequence[PyTree]) -> PyTree:
    """The inverse of `unstacked`."""

    def stack(*layers: Any) -> Any:
        if not isinstance(x := layers[0], jax.ShapeDtypeStruct):
            return (np if isinstance(x, np.ndarray) else jnp).stack(layers)
        return x.update(shape=(len(layers), *x.shape), sharding=_respecified(x.sharding, lambda spec: (None, *spec)))

    return jax.tree.map(stack, *trees)


def _respecified(sharding: Any, change: Callable[[tuple[Any, ...]], tuple[Any, ...]]) -> Any:
    if not isinstance(sharding, jax.NamedSharding):
        return sharding
    return sharding.update(spec=jax.sharding.PartitionSpec(*change(tuple(sharding.spec))))


def over_layers(fn: Callable[..., Any], path: str) -> Callable[..., Any]:
    """`fn`, which takes one layer's arrays, for those at `path`."""
    for _ in range(layer_axes(path)):
        fn = jax.vmap(fn)
    return fn


def one_layer(path: str, node: PyTree) -> PyTree:
    """The shapes of a layer of `node`."""
    axes = layer_axes(path)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[axes:], x.dtype), node) if axes else node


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

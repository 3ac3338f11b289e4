"""Runs a function of one layer on all layers of the same shapes at once, so that it is traced and compiled once."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from robustlr._tree import PyTree, layer_axes, layer_shape


def in_groups(
    fn: Callable[..., Any], *arguments: Mapping[str, PyTree], in_turn: bool = False, may_be_split: bool = False
) -> dict[str, Any]:
    """`fn(*(each[path] for each in arguments))` for every path of the first, and every layer of a joined stack.

    A group is a batch on an accelerator. On a CPU it is a loop, as XLA's batched products are several times slower.

    Args:
        fn: A function of one layer's arrays.
        *arguments: Its arguments, by path.
        in_turn: Whether it is a loop everywhere. In a batch, a conditional computes both branches.
        may_be_split: Whether the arrays may be split over a mesh. An Auto mesh hides how, so they then stay apart.
    """
    members = {path: tuple(each[path] for each in arguments) for path in arguments[0]}
    groups = collections.defaultdict(list)
    for path, args in members.items():
        hidden = may_be_split and any(map(_on_auto_mesh, jax.tree.leaves(args)))
        groups[path if hidden else _kind(path, args)].append(path)

    def looped(*rows: PyTree) -> PyTree:
        return jax.lax.map(lambda args: fn(*args), rows)

    results = {}
    for paths in groups.values():
        shapes = {path: layer_shape(path, members[path]) for path in paths}
        if list(shapes.values()) == [()]:
            results[paths[0]] = fn(*members[paths[0]])
            continue
        rows = concatenated({path: members[path] for path in paths})
        done = looped(*rows) if in_turn else jax.lax.platform_dependent(*rows, cpu=looped, default=jax.vmap(fn))
        results |= divided(done, shapes)
    return {path: results[path] for path in members}


def in_groups_where_it_pays(fn: Callable[..., Any], *arguments: Mapping[str, PyTree]) -> dict[str, Any]:
    """`in_groups` for the work of every step. On a CPU, copying that into groups would cost more than it saves."""

    def separately(first: Mapping[str, PyTree], *others: Mapping[str, PyTree]) -> dict[str, Any]:
        return {path: in_groups(fn, {path: x}, *others, in_turn=True)[path] for path, x in first.items()}

    return jax.lax.platform_dependent(*arguments, cpu=separately, default=functools.partial(in_groups, fn))


def concatenated(trees: Mapping[str, PyTree]) -> PyTree:
    """One tree whose arrays have a row for each layer."""

    def join(*arrays: jax.Array) -> jax.Array:
        pairs = zip(trees, arrays, strict=True)
        return jnp.concatenate([x.reshape(-1, *x.shape[layer_axes(path) :]) for path, x in pairs])

    return jax.tree.map(join, *trees.values())


def divided(rows: PyTree, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, PyTree]:
    """The inverse of `concatenated`, given each path's `layer_shape`."""

    def part(shape: tuple[int, ...], stop: int) -> PyTree:
        return jax.tree.map(lambda x: x[stop - math.prod(shape) : stop].reshape(shape + x.shape[1:]), rows)

    stops = itertools.accumulate(map(math.prod, shapes.values()))
    return {path: part(shape, stop) for (path, shape), stop in zip(shapes.items(), stops, strict=True)}


def _kind(path: str, args: PyTree) -> Hashable:
    leaves, treedef = jax.tree.flatten(args)
    axes, types = layer_axes(path), map(jax.typeof, leaves)
    return treedef, *((x.shape[axes:], x.dtype, tuple(x.sharding.spec)[axes:]) for x in types)


def _on_auto_mesh(x: jax.Array) -> bool:
    mesh = jax.typeof(x).sharding.mesh
    return any(mesh.shape[name] > 1 for name in mesh.auto_axes)

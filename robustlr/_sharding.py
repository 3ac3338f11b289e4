"""Where arrays lie on a mesh. An Explicit mesh shows in their types; an Auto one only on concrete arrays and shapes."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

Axes = tuple[str, ...]  # The mesh axes that split one axis of an array, the major one first.


def sharding_of(x: Any) -> NamedSharding | None:
    """None if `x` is on no mesh, or if its place is the partitioner's choice."""
    sharding = jax.typeof(x).sharding if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return None
    return sharding if isinstance(sharding.mesh, Mesh) or sharding.mesh.explicit_axes or any(sharding.spec) else None


def with_declared_shardings(shapes: Any) -> Any:
    """Gives each shape in a `Partitioned` box of Linen the box's sharding, if the mesh has its axes."""

    def is_box(node: Any) -> bool:
        return hasattr(type(node), "get_partition_spec")

    def placed(box: Any, x: Any) -> Any:
        mesh, spec = getattr(box, "mesh", None) or jax.sharding.get_abstract_mesh(), box.get_partition_spec()
        if hasattr(box, "rules"):  # Its names are logical. The core imports no Flax, but the box's own module has.
            spec = sys.modules["flax.linen"].logical_to_mesh_axes(box.names, box.rules)
        fits = not mesh.empty and set(jax.tree.leaves(tuple(spec))) <= set(mesh.axis_names)
        unplaced = isinstance(x, jax.ShapeDtypeStruct) and not ((own := sharding_of(x)) and any(own.spec))
        return x.update(sharding=NamedSharding(mesh, spec)) if fits and unplaced else x

    def declared(node: Any) -> Any:
        return jax.tree.map(functools.partial(placed, node), node) if is_box(node) else node

    return jax.tree.map(declared, shapes, is_leaf=is_box)


def axes_of(sharding: NamedSharding, ndim: int) -> list[Axes]:
    entries = (*sharding.spec, *[None] * ndim)[:ndim]
    return [(entry,) if isinstance(entry, str) else tuple(entry or ()) for entry in entries]


def split(like: NamedSharding, *axes: Axes) -> NamedSharding:
    """On the same mesh, with these mesh axes for the leading axes of an array. With none, it is replicated."""
    return like.update(spec=PartitionSpec(*(each or None for each in axes)))


def is_explicit(sharding: NamedSharding | None) -> bool:
    return sharding is not None and bool(sharding.mesh.explicit_axes)


def place(x: Any, sharding: NamedSharding | None) -> Any:
    """`x`, which is an array or a pytree of them, with that sharding."""
    if sharding is None:
        return x
    if isinstance(sharding.mesh, Mesh) and not any(isinstance(a, jax.core.Tracer) for a in jax.tree.leaves(x)):
        return jax.device_put(x, sharding)
    return (jax.sharding.reshard if is_explicit(sharding) else jax.lax.with_sharding_constraint)(x, sharding)


def replicated(x: jax.Array) -> jax.Array:
    sharding = sharding_of(x)
    return x if sharding is None else place(x, split(sharding))


def partitioned(fn: Callable[[Any], Any], arrays: Any, *, out: NamedSharding | None) -> Any:
    """`fn(arrays)` with the sharding `out`. The steps between are left to the partitioner, on an Explicit mesh too."""
    if out is None or (mesh := _explicit_mesh(arrays, out)) is None:
        return place(fn(arrays), out if out and isinstance(out.mesh, Mesh) else None)
    return _on(mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto)), fn, arrays, out)


def gathered(fn: Callable[[Any], Any], arrays: Any, *, out: NamedSharding) -> Any:
    """`fn(arrays)` with the sharding `out`. On an Explicit mesh every device gets all of `arrays`."""
    return fn(arrays) if (mesh := _explicit_mesh(arrays, out)) is None else _on(mesh, fn, arrays, out)


def _explicit_mesh(arrays: Any, out: NamedSharding) -> AbstractMesh | None:
    meshes = (out.mesh.abstract_mesh, *(jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays)))
    return next((mesh for mesh in (*meshes, jax.sharding.get_abstract_mesh()) if mesh.explicit_axes), None)


def _on(mesh: AbstractMesh, fn: Callable[[Any], Any], arrays: Any, out: NamedSharding) -> Any:
    """An empty spec means whole on an Explicit axis, and anything on an Auto one."""
    with jax.sharding.use_abstract_mesh(mesh):
        result = fn(jax.sharding.reshard(arrays, PartitionSpec()))
    with jax.sharding.use_abstract_mesh(out.mesh.abstract_mesh):
        return jax.sharding.reshard(result, out.spec)


def inner(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a.T @ b`, whole on each device. Of bases that are split by rows, only this small matrix crosses devices."""
    sharding = jax.typeof(a).sharding
    return jnp.matmul(a.T, b, out_sharding=split(sharding) if is_explicit(sharding) else None)

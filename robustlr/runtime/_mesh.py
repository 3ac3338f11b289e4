"""Reads `--mesh`, and decides from its shape alone how each array of a model is split over that mesh."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from robustlr._sharding import split
from robustlr._tree import PyTree, path_name
from robustlr.weights import Factors, stored_factors

AXES = "data", "fsdp", "tensor"
_LEAST_ENTRIES = 1024  # A smaller array is not worth a collective.


def mesh_shape(words: Sequence[str], devices: int, on_each_host: int) -> dict[str, int]:
    """The sizes of `AXES`, from words such as `fsdp=4`. The devices that are left over divide the batch."""
    given, sizes = " ".join(words), {}
    for part in re.split(r"[,\s]+", re.sub(r"\s*=\s*", "=", given).strip(", ").lower()) if words else ():
        if not (found := re.fullmatch(rf"({'|'.join(AXES)})=([1-9][0-9]{{0,8}})", part)) or found[1] in sizes:
            raise ValueError(f"--mesh takes sizes for data, fsdp and tensor, once each, as in fsdp=4; got {given!r}.")
        sizes[found[1]] = int(found[2])
    shape = dict.fromkeys(AXES, 1) | {"data": max(devices // math.prod(sizes.values()), 1)} | sizes
    if math.prod(shape.values()) != devices:
        raise ValueError(f"--mesh {given} does not fit: its sizes must multiply to the number of devices, {devices}.")
    if on_each_host % shape["tensor"]:
        raise ValueError(f"--mesh {given} does not fit: tensor must divide the {on_each_host} devices of each host.")
    return shape


def shardings(tree: PyTree, mesh: jax.sharding.Mesh) -> PyTree:
    """For parameters, alone or with their optimizer's state. A core and its statistics are whole on every device."""
    whole = NamedSharding(mesh, PartitionSpec())
    sizes = {name: mesh.shape[name] for name in ("tensor", "fsdp") if mesh.shape.get(name, 1) > 1}
    if not sizes:
        return jax.tree.map(lambda _: whole, tree)
    # The first part of a weight's path is the place of the parameters in `tree`.
    cores = {"/" + path.partition("/")[2]: weight.S.shape for path, weight in stored_factors(tree).items()}

    def of_basis(basis: Any, names: Sequence[str]) -> NamedSharding:
        (rows,) = _spread(basis.shape[-2:-1], {name: sizes[name] for name in names})
        return split(whole, *[()] * (basis.ndim - 2), rows)

    def of(path: jax.tree_util.KeyPath, leaf: Any) -> Any:
        if isinstance(leaf, Factors):
            # Tensor parallelism splits a kernel's longer side. FSDP splits both bases over all that it can.
            on_v = leaf.V.shape[-2] >= leaf.U.shape[-2]
            U, V = (list(sizes) if longer or "fsdp" in sizes else [] for longer in (not on_v, on_v))
            return dataclasses.replace(leaf, U=of_basis(leaf.U, U), S=whole, V=of_basis(leaf.V, V))  # type: ignore[arg-type]
        shape, name = getattr(leaf, "shape", ()), path_name(path)
        is_core = any(shape == own and name.endswith(end) for end, own in cores.items())
        return whole if is_core or math.prod(shape) < _LEAST_ENTRIES else split(whole, *_spread(shape, sizes))

    return jax.tree.map_with_path(of, tree, is_leaf=lambda node: isinstance(node, Factors))


def _spread(shape: Sequence[int], sizes: dict[str, int]) -> list[tuple[str, ...]]:
    """Each mesh axis in turn goes to the longest axis that it still divides, and to the last among equals."""
    left, axes = list(shape), [tuple[str, ...]()] * len(shape)
    for name, size in sizes.items():
        if fitting := [(length, axis) for axis, length in enumerate(left) if length % size == 0]:
            _, axis = max(fitting)
            left[axis], axes[axis] = left[axis] // size, (*axes[axis], name)
    return axes

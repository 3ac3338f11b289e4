"""The devices of a run: batches are divided among them, and weights are on each or split as `--mesh` says."""

import contextlib
from collections.abc import Iterator, Sequence
from importlib import metadata
from typing import Any, Protocol

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from robustlr._tree import is_key
from robustlr.runtime import hosts
from robustlr.runtime._mesh import mesh_shape, shardings


class Examples(Protocol):
    """Inputs and their targets, as a `data.Split` holds them."""

    @property
    def x(self) -> Any: ...

    @property
    def y(self) -> np.ndarray: ...


class Devices:
    """Those of all hosts, or with `local` of this one."""

    def __init__(self, mesh: Sequence[str] | None = None, *, local: bool = False) -> None:
        devices = jax.local_devices() if local else sorted(jax.devices(), key=lambda device: device.process_index)
        shape = mesh_shape(mesh or (), len(devices), jax.local_device_count())
        shape = {name: size for name, size in shape.items() if size > 1 or name == "data"}
        # Auto axes let XLA gather what QR and SVD need, and reduce BatchNorm statistics over all devices.
        grid = np.reshape(np.array(devices), list(shape.values()))
        self._mesh = jax.sharding.Mesh(grid, tuple(shape), axis_types=(AxisType.Auto,) * len(shape))
        self.count, self.platform, self.splits_weights = len(devices), devices[0].platform, len(shape) > 1
        self.replicated = NamedSharding(self._mesh, PartitionSpec())
        self.divided = NamedSharding(self._mesh, PartitionSpec(tuple(name for name in shape if name != "tensor")))
        self._one_host = self.replicated.is_fully_addressable

    def replicate(self, tree: Any) -> Any:
        """Arrays that each host has made for itself take the first host's values, as theirs may differ by rounding."""
        return self._put(tree, jax.tree.map(lambda _: self.replicated, tree))

    def place(self, tree: Any) -> Any:
        """`replicate` for a model or the state of its training, whose large arrays the mesh may split."""
        return self._put(tree, shardings(tree, self._mesh))

    def keep(self, tree: Any) -> Any:
        """`place`, for the results of a compiled program."""
        return jax.lax.with_sharding_constraint(tree, shardings(tree, self._mesh))

    def loading(self) -> contextlib.AbstractContextManager[Any]:
        """If weights are to be split, new arrays stay in the host's memory, so that no device ever holds them all."""
        if self.splits_weights:
            with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out.
                return jax.default_device(jax.local_devices(backend="cpu")[0])
        return contextlib.nullcontext()

    def spread(self, tree: Any) -> Any:
        """One batch, from each host's own rows."""
        if self._one_host:
            return jax.device_put(tree, self.divided)
        return jax.tree.map(lambda rows: jax.make_array_from_process_local_data(self.divided, rows), tree)

    def read(self, split: Examples, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """This host's inputs and labels of a batch."""
        own = index if self._one_host else hosts.own_share(index)
        return split.x[own], split.y[own]

    def batches(self, split: Examples, size: int) -> Iterator[tuple[jax.Array, jax.Array, int]]:
        """Inputs, labels and how many of them are real: the last batch is padded, so that one shape serves."""
        for start in range(0, len(split.y), size):
            index = np.minimum(np.arange(start, start + size), len(split.y) - 1)
            x, y = self.spread(self.read(split, index))
            yield x, y, min(size, len(split.y) - start)

    def _put(self, tree: Any, places: Any) -> Any:
        return jax.device_put(tree, places) if self._one_host else jax.tree.map(_everywhere, tree, places)


def _everywhere(leaf: Any, sharding: NamedSharding) -> jax.Array:
    if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
        return jax.device_put(leaf, sharding)
    if is_key(leaf):
        return jax.random.wrap_key_data(_everywhere(jax.random.key_data(leaf), sharding), dtype=leaf.dtype)
    own = np.asarray(leaf)
    return hosts.placed(np.asarray(multihost_utils.broadcast_one_to_all(own), own.dtype), sharding)


def environment(devices: int) -> dict[str, Any]:
    return {
        "devices": f"{devices} x {jax.local_devices()[0].device_kind}",
        "versions": {name: metadata.version(name) for name in ("robustlr", "jax", "flax", "optax")},
    }

"""Data parallelism: weights on every device, and batches divided among them."""

from collections.abc import Iterator
from importlib import metadata
from typing import Any, Protocol

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from robustlr._tree import is_key
from robustlr.runtime import hosts


class Examples(Protocol):
    """Inputs and their targets, as a `data.Split` holds them."""

    @property
    def x(self) -> Any: ...

    @property
    def y(self) -> np.ndarray: ...


class Devices:
    """Those of all hosts, or with `local` of this one."""

    def __init__(self, *, local: bool = False) -> None:
        devices = jax.local_devices() if local else sorted(jax.devices(), key=lambda device: device.process_index)
        # Auto axes let XLA gather what QR and SVD need, and reduce BatchNorm statistics over all devices.
        mesh = jax.sharding.Mesh(np.array(devices), ("data",), axis_types=(AxisType.Auto,))
        self.count, self.platform = len(devices), devices[0].platform
        self.replicated = NamedSharding(mesh, PartitionSpec())
        self.divided = NamedSharding(mesh, PartitionSpec("data"))
        self._one_host = self.replicated.is_fully_addressable

    def replicate(self, tree: Any) -> Any:
        """Arrays that each host has made for itself take the first host's values, as theirs may differ by rounding."""
        return jax.device_put(tree, self.replicated) if self._one_host else jax.tree.map(self._everywhere, tree)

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

    def _everywhere(self, leaf: Any) -> jax.Array:
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            return jax.device_put(leaf, self.replicated)
        if is_key(leaf):
            return jax.random.wrap_key_data(self._everywhere(jax.random.key_data(leaf)), dtype=leaf.dtype)
        own = np.asarray(leaf)
        value = np.asarray(multihost_utils.broadcast_one_to_all(own), own.dtype)
        return jax.make_array_from_callback(value.shape, self.replicated, lambda index: value[index])


def environment(devices: int) -> dict[str, Any]:
    return {
        "devices": f"{devices} x {jax.local_devices()[0].device_kind}",
        "versions": {name: metadata.version(name) for name in ("robustlr", "jax", "flax", "optax")},
    }

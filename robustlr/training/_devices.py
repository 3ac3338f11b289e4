"""Data parallelism: weights on every local device, and batches divided among them."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from robustlr.data._dataset import Split


class Devices:
    def __init__(self) -> None:
        devices = jax.local_devices()
        # Auto axes let XLA gather what QR and SVD need, and reduce BatchNorm statistics over all devices.
        mesh = jax.sharding.Mesh(np.array(devices), ("data",), axis_types=(AxisType.Auto,))
        self.count, self.platform = len(devices), devices[0].platform
        self.replicated = NamedSharding(mesh, PartitionSpec())
        self.divided = NamedSharding(mesh, PartitionSpec("data"))

    def replicate(self, tree: Any) -> Any:
        return jax.device_put(tree, self.replicated)

    def spread(self, tree: Any) -> Any:
        return jax.device_put(tree, self.divided)

    def divide(self, split: Split) -> tuple[jax.Array, jax.Array]:
        return self.spread((split.x, split.y))

    def batches(self, split: Split, size: int) -> Iterator[tuple[jax.Array, jax.Array, int]]:
        """Inputs, labels and how many of them are real: the last batch is padded, so that one shape serves."""
        for start in range(0, len(split), size):
            index = np.minimum(np.arange(start, start + size), len(split) - 1)
            yield *self.divide(split.take(index)), min(size, len(split) - start)

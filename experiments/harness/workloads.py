"""What is timed on images: a network, a batch size and capacities."""

import dataclasses
from collections.abc import Callable

import numpy as np

CLASSES = 10
CYCLE = 10  # Batches in one cycle of RobustDLRT, and so in one timing.

Timed = Callable[[], object]  # Runs one timing's steps and waits for them.


@dataclasses.dataclass(frozen=True)
class Counted:
    """A `Timed` that can tell the multiply-adds that one of its steps needs, on average."""

    timed: Timed
    multiply_adds: Callable[[], float]

    def __call__(self) -> object:
        return self.timed()


@dataclasses.dataclass(frozen=True)
class Workload:
    """A network whose convolutions, but the first, store min(capacity, channels / divisor) columns a side."""

    model: str
    pixels: int
    batch: int
    capacity: int
    divisor: int

    @property
    def name(self) -> str:
        return f"{self.model}, {self.pixels} px, batch {self.batch}"

    def capacities(self, n_in: int, n_out: int, *, pointwise: bool) -> tuple[int, int]:
        c_in, c_out = (min(self.capacity, n // self.divisor) for n in (n_in, n_out))
        return (min(c_in, c_out),) * 2 if pointwise else (c_in, c_out)

    def batch_of(self, source: str | None) -> tuple[np.ndarray, np.ndarray]:
        """Channels-last images and labels: random, or the first of `source` resampled to this size."""
        shape = (self.batch, self.pixels, self.pixels, 3)
        if source is None:
            rng = np.random.default_rng(0)
            return rng.random(shape, np.float32), rng.integers(CLASSES, size=self.batch, dtype=np.int32)

        from robustlr import data

        train = data.load(source).train
        batch = train.take(np.arange(self.batch) % len(train))
        rows, columns = (np.arange(self.pixels) * n // self.pixels for n in batch.x.shape[1:3])
        return np.broadcast_to(batch.inputs()[:, rows][:, :, columns], shape).copy(), batch.y % CLASSES

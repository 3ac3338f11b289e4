"""The training batches. Their order follows from the seed and the step's number alone, so a run resumes exactly."""

import itertools
from collections.abc import Iterator

import numpy as np

from robustlr._tree import PyTree
from robustlr.data import training_batches
from robustlr.training._plan import Plan

_BATCHES_AHEAD = 4


def batches(plan: Plan, first: int) -> Iterator[tuple[int, tuple[PyTree, PyTree]]]:
    """Each step's number and examples, from step `first` on. A private step gets all rows, and their people."""
    train, size, devices, steps = plan.dataset.train, plan.config.batch_size, plan.devices, range(first, plan.steps)
    if plan.config.epsilon:
        yield from zip(steps, itertools.repeat(devices.replicate(((np.asarray(train.x), train.y), train.people))))
        return

    batch_of = training_batches(train.x, size, plan.config.seed)

    def read(index: int) -> tuple[np.ndarray, np.ndarray]:
        batch = batch_of(index // plan.replays)
        x, y = devices.read(train, batch.rows)
        return batch.cut(x), batch.cut(y)

    if not (plan.dataset.streams and steps):
        yield from zip(steps, map(devices.spread, map(read, steps)), strict=True)
        return

    import grain  # Slow to import.

    options = grain.ReadOptions(num_threads=2, prefetch_buffer_size=_BATCHES_AHEAD)
    ahead = grain.MapDataset.range(first, plan.steps).map(read).to_iter_dataset(options)
    yield from zip(steps, map(devices.spread, ahead), strict=True)

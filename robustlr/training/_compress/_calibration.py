"""Chooses the training inputs on which the kernels are weighed."""

import math

import numpy as np

from robustlr.data import Split, is_text, text_lengths
from robustlr.training._compress._source import Source

_LEAST_EXAMPLES, _MOST_EXAMPLES = 64, 512
# As tokens or as numbers: of all examples together, and of one batch.
_ENTRIES = {"text": 2**14, "other": 2**24}
_ENTRIES_AT_ONCE = {"text": 2**11, "language model": 2**10, "other": 2**20}


def usual_count(source: Source) -> int:
    train = source.dataset.train
    count = _ENTRIES["text" if source.task.reads_text else "other"] // _entries_of(train)
    return min(max(count, 1 if source.task.generates else _LEAST_EXAMPLES), _MOST_EXAMPLES, len(train))


def calibration_batches(source: Source, count: int, seed: int) -> list[np.ndarray]:
    """About `count` inputs, in batches of one shape. Texts are the longer ones, which waste less on padding."""
    train = source.dataset.train
    if count > len(train):
        raise ValueError(f"--calibration-examples must be at most the {len(train):,} training examples, got {count:,}.")
    order, width = np.random.default_rng(seed).permutation(len(train)), _width(train)
    if width:
        order = order[np.argsort(2 * text_lengths(train.x)[order] <= width, kind="stable")]
    kind = "language model" if source.task.generates else "text" if width else "other"
    size = count // math.ceil(count / max(_ENTRIES_AT_ONCE[kind] // _entries_of(train), 1))
    batches = (train.take(order[start : start + size]).inputs() for start in range(0, count - size + 1, size))
    return [x[:, :width] if width else x for x in batches]


def _width(split: Split) -> int | None:
    """The tokens that hold nearly every text; None for other inputs."""
    return math.ceil(np.quantile(text_lengths(split.x), 0.95)) if is_text(split.x) else None


def _entries_of(split: Split) -> int:
    return _width(split) or math.prod(split.x.shape[1:])

"""Reads a target as a quantity, such as a price, in place of classes."""

import collections
from collections.abc import Sequence

import numpy as np

from robustlr.data._labels import MOST_CLASSES
from robustlr.data._numbers import readings
from robustlr.data._source import Quantity, Shard, Target
from robustlr.data._tables import Table

_ARRAY = "y"


def is_quantity(tables: Sequence[Table], name: str, typical: Sequence[np.ndarray], quantity: Quantity) -> bool:
    """Whether to read that column as a quantity, judged by the `typical` rows of each table."""
    if not callable(quantity):
        return quantity
    counts, words = collections.Counter[float](), 0
    for table, rows in zip(tables, typical, strict=True):
        for span, block in table.blocks([name]) if rows.any() else ():
            (point, comma), missing = (array[..., 0, rows[span]] for array in readings(block))
            # Of two readings, the smaller is the one that has decimals.
            values = np.where(np.isnan(point) | (np.abs(comma) < np.abs(point)), comma, point)
            words += int(np.sum(np.isnan(values) & ~missing))
            if len(counts) <= MOST_CLASSES:
                counts.update(_counted(values[~np.isnan(values)]))
            elif counts.total() > words:
                break
    return counts.total() > words and quantity(Target(name, counts, of_table=True))


def with_quantities(shards: list[Shard], private: Sequence[bool], quantity: Quantity) -> list[Shard]:
    """The shards of arrays with `y` as a quantity, if it is to be read as one. The readers of tables do that alone."""
    if not quantity or shards[0].target:
        return shards
    if any(shard.classes is not None or shard.preprocessing or shard.y.dtype.kind not in "iuf" for shard in shards):
        if quantity is True:
            raise ValueError(
                f"This --task needs a table or arrays with a target of numbers; {shards[0].origin} have classes."
            )
        return shards
    ys = [np.atleast_1d(shard.y) for shard in shards]
    if callable(quantity):
        shown = np.concatenate([y.ravel() for y, hidden in zip(ys, private, strict=True) if not hidden])
        if not quantity(Target(_ARRAY, _counted(shown[np.isfinite(shown)]), of_table=shards[0].x.ndim == 2)):
            return shards
    for shard, y in zip(shards, ys, strict=True):
        if (bad := np.flatnonzero(~(np.abs(y) <= np.finfo(np.float32).max))).size:
            raise ValueError(
                f"{shard.origin}: the target must be finite in float32, got {y.flat[bad[0]]} for example {bad[0]}."
            )
    return [shard._replace(y=shard.y.astype(np.float32), target=_ARRAY) for shard in shards]


def _counted(values: np.ndarray) -> dict[float, int]:
    distinct, counts = np.unique(values.astype(float), return_counts=True)
    return dict(zip(distinct.tolist(), counts.tolist(), strict=True))

"""The rows of one source or of several sites, text or arrays, before they are divided."""

import dataclasses
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from robustlr.data import _assemble, _load
from robustlr.data._paths import as_path
from robustlr.data._source import PublicRows, Reading, data_files
from robustlr.data._tables import table_kind


@dataclasses.dataclass(frozen=True)
class Pool:
    """Columns of one length.

    Attributes:
        task: `"classification"`, `"multiple-choice"` or `"language-model"`.
        columns: `part`, `site`, and whichever apply of `x`, `text`, `pair`, `choices`, `label`, `client` and `stratum`.
            Labels are text, and `part` is `train`, `validation` or `test`.
        bounds: As in `Dataset`.
        classes: Those that the source lists, in its order.
        names: The tables' own name for each column.
        held_files: The tables whose rows are not for training.
    """

    task: str
    columns: dict[str, np.ndarray]
    bounds: tuple[float, float] | None = None
    classes: tuple[str, ...] = ()
    names: dict[str, str] = dataclasses.field(default_factory=dict)
    held_files: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.columns["part"])

    def take(self, index: np.ndarray) -> "Pool":
        return dataclasses.replace(self, columns={name: column[index] for name, column in self.columns.items()})


def table_files(source: str) -> list[tuple[Path, set[str]]]:
    """The tables of a file or a folder, each with the parts that its name tells."""
    path = as_path(source)
    if path.is_dir():
        return data_files(path, lambda file: table_kind(file) is not None)
    return [(path, set())] if path.exists() and table_kind(path) else []


def array_pool(sources: Sequence[str], public: PublicRows | None = None, stored_classes: Collection[str] = ()) -> Pool:
    """`public` is as in `Reading`, and `stored_classes` are those of a run that has begun."""
    sited = [
        (site, shard) for site, source in enumerate(sources) for shard in _load.read(source, Reading(public=public))
    ]
    shards = _assemble.checked_together([shard for _, shard in sited])
    for site in range(len(sources)):
        _assemble.check_train_is_named([shard for own, shard in sited if own == site])
    sizes, meant = [len(shard.y) for shard in shards], _assemble.meanings([shard.part for shard in shards])
    masks = _assemble.public_masks(public, [shard.part for shard in shards], sizes) if public else None
    inputs, bounds = _assemble.common_inputs(shards, masks)
    labels, classes = _assemble.class_indices(shards, masks, stored_classes)
    columns = {"x": np.concatenate(list(map(np.asarray, inputs))), "label": np.array(classes)[np.concatenate(labels)]}
    columns |= {"part": np.repeat(meant, sizes), "site": np.repeat([site for site, _ in sited], sizes)}
    held = tuple(shard.told_by for shard, part in zip(shards, meant, strict=True) if shard.told_by and part != "train")
    return Pool("classification", columns, bounds, classes if _assemble.lists_classes(shards) else (), held_files=held)

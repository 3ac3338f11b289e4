"""The rows of one source or of several sites, text or arrays, before they are divided."""

import dataclasses
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from robustlr.data import _assemble, _load
from robustlr.data._idx import is_idx
from robustlr.data._npz import is_npz
from robustlr.data._people import check_people, person_numbers
from robustlr.data._source import Names, PublicRows, Reading, Shard, data_files
from robustlr.data._table_files import data_tables
from robustlr.data._tables import table_kind
from robustlr.runtime import as_path


@dataclasses.dataclass(frozen=True)
class Pool:
    """Columns of one length.

    Attributes:
        task: `"classification"`, `"multiple-choice"` or `"language-model"`.
        columns: `part`, `site`, and whichever apply of `x`, `text`, `pair`, `choices`, `label`, `client`, `stratum`
            and `person`. Labels and people are text, and `part` is `train`, `validation` or `test`.
        bounds: As in `Dataset`.
        classes: Those that the source lists, in its order.
        names: The tables' own name for each column.
        held_files: The files or folders whose rows are not for training, relative to their source.
        preprocessing: As in `Dataset`.
    """

    task: str
    columns: dict[str, np.ndarray]
    bounds: tuple[float, float] | None = None
    classes: tuple[str, ...] = ()
    names: dict[str, str] = dataclasses.field(default_factory=dict)
    held_files: tuple[str, ...] = ()
    preprocessing: dict[str, Any] | None = None

    def __len__(self) -> int:
        return len(self.columns["part"])

    def people(self) -> np.ndarray | None:
        """An int32 for each row, which the rows of one person share."""
        return person_numbers(self.columns["person"]) if "person" in self.columns else None

    def take(self, index: np.ndarray) -> "Pool":
        return dataclasses.replace(self, columns={name: column[index] for name, column in self.columns.items()})


def table_files(source: str) -> list[tuple[Path, set[str]]]:
    """The tables of a file or a folder, each with the parts that its name tells. None if it holds other data."""
    path = as_path(source)
    if not path.is_dir():
        return [(path, set())] if path.exists() and table_kind(path) else []
    tables = data_tables(data_files(path, lambda file: table_kind(file) is not None))
    if any(table_kind(file) in ("csv", "tsv", "jsonl") for file, _ in tables):
        return tables
    has_arrays = data_files(path, lambda file: is_npz(file) or is_idx(file))
    return [] if has_arrays else tables


def array_pool(
    sources: Sequence[str],
    public: PublicRows | None = None,
    stored_classes: Collection[str] = (),
    stored: dict[str, Any] | None = None,
    *,
    label: str | None = None,
    encoding: str | None = None,
    person: str | None = None,
) -> Pool:
    """`stored_classes` are those of a run that has begun, and the other options are as in `Reading`."""

    def public_at_site(told: Sequence[str | None], names: Names) -> np.ndarray:
        """Sites are split together, and one alone may have no public rows. Files are split where they are."""
        assert public
        alone = names is not None or len(sources) == 1
        return public(told, names) if alone else np.array([part not in (None, "train") for part in told], bool)

    reading = Reading(
        label=label, encoding=encoding, person_column=person, public=public and public_at_site, stored=stored
    )
    by_site = [_load.read_source(sources[0], reading)]
    reading = dataclasses.replace(reading, stored=by_site[0][0].preprocessing or stored)  # One recipe for all pictures.
    by_site += [_load.read_source(source, reading) for source in sources[1:]]
    for own in by_site:
        _assemble.check_train_is_named(own)
    shards = _assemble.checked_together([shard for own in by_site for shard in own])
    sizes, meant = [len(shard.y) for shard in shards], _assemble.meanings([shard.part for shard in shards])
    parts, people, masks = np.repeat(meant, sizes), _assemble.people_in(shards), None
    if public and all(shard.names is not None for shard in shards):
        masks = [mask for own in by_site for mask in _public_files(public, own)]
        parts[np.concatenate(masks) & (parts == "train")] = "test"
    elif public:
        masks = _assemble.public_masks(public, [shard.part for shard in shards], sizes, people)
    inputs, bounds = _assemble.common_inputs(shards, masks)
    labels, classes = _assemble.class_indices(shards, masks, stored_classes)
    columns = {"x": np.concatenate(list(map(np.asarray, inputs))), "label": np.array(classes)[np.concatenate(labels)]}
    columns |= {"part": parts, "site": np.repeat([site for site, own in enumerate(by_site) for _ in own], sizes)}
    if people is not None:
        check_people(people, parts)
        columns["person"] = people
    held = tuple(shard.told_by for shard, part in zip(shards, meant, strict=True) if shard.told_by and part != "train")
    listed = classes if _assemble.lists_classes(shards) else ()
    return Pool("classification", columns, bounds, listed, held_files=held, preprocessing=shards[0].preprocessing)


def _public_files(public: PublicRows, shards: list[Shard]) -> list[np.ndarray]:
    names = [name for shard in shards for name in shard.names or ()]
    return _assemble.public_masks(public, [shard.part for shard in shards], [len(shard.y) for shard in shards], names)

"""Decides which files of a folder are its tables, and reads them alike."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from robustlr.data._source import PARTS
from robustlr.data._tables import Table, Watch, first_columns, read_table, table_kind

Files = list[tuple[Path, set[str]]]  # Each with the parts that its name tells.

# A folder often has its rows in two formats, and its description in a third.
_PREFERENCE = ({"csv", "tsv", "jsonl"}, {"parquet"}, {"xlsx"}, {"json"}, {"txt"})
_PAPERWORK = re.compile(
    r"~\$.*|(\w+[-_ ]?)?submission|readme|licen[cs]e|requirements|citation|changelog|codebook|state"
    r"|(data(set)?[-_ ]?)?(meta(data)?|infos?|description|dict(ionary)?)"
)


def data_tables(
    files: Files, expected: Collection[str] = (), encoding: str | None = None, *, one_format: bool = False
) -> Files:
    """Those of the best format. One that is named like paperwork counts only if it has the others' columns."""
    papers = [file for file, parts in files if not parts and _PAPERWORK.fullmatch(_stem(file))]
    chosen = _best_format([pair for pair in files if pair[0] not in papers] or files, one_format)
    kept = {file for file, _ in chosen}
    alike = {kind for kinds in _PREFERENCE if not kinds.isdisjoint(map(table_kind, kept)) for kind in kinds}
    if not (papers := [file for file in papers if file not in kept and table_kind(file) in alike]):
        return chosen
    usual, _ = min(chosen, key=lambda pair: "test" in pair[1])
    needed = first_columns(usual, expected, encoding) | set(expected)
    kept.update(file for file in papers if needed and needed <= first_columns(file, expected, encoding))
    return [pair for pair in files if pair[0] in kept]


def _best_format(files: Files, one_format: bool) -> Files:
    """Unless `one_format`, files of the others add a part that they are named for and that is lacking."""
    chosen: Files = []
    for kinds in _PREFERENCE:
        found = [(file, parts) for file, parts in files if table_kind(file) in kinds]
        if not chosen:
            chosen = found
            continue
        told = {part for _, parts in chosen for part in parts or {"train"}}
        if not one_format and ("train" not in told or kinds & {"parquet", "xlsx"}):
            chosen += [(file, parts) for file, parts in found if _stem(file) in PARTS and not parts & told]
    return chosen


def _stem(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).stem


def check_parts_are_told(files: Files) -> None:
    """Refuses a file whose name tells several splits, or none beside others whose names do."""
    for file, named in files:
        if len(named) > 1 or (not named and any(others for _, others in files)):
            raise ValueError(f"Cannot tell which split {str(file)!r} is. Put train, dev or test in its name.")


def training_table(files: Files) -> Path:
    return next((file for file, named in files if named <= {"train"}), files[0][0])


def relative_name(file: Path, files: Files) -> str:
    """Its name within the folder of `files`, which lie in it or in its subfolders for parts."""
    depth = min(len(other.parts) for other, _ in files)
    depth -= len({other.parts[: depth - 1] for other, _ in files}) > 1
    return "/".join(file.parts[depth - 1 :])


def read_tables(
    paths: Sequence[Path], expected: Collection[str], encoding: str | None, private: bool, watch: Watch | None = None
) -> list[Table]:
    """The encoding that is detected in one file holds for the next."""
    tables: list[Table] = []
    for path in paths:
        likely = code_page(tables)
        tables.append(
            read_table(path, expected, encoding=encoding, likely_encoding=likely, private=private, watch=watch)
        )
    return tables


def code_page(tables: Sequence[Table]) -> str | None:
    """The first encoding that is not Unicode."""
    return next((table.encoding for table in tables if not (table.encoding or "utf").startswith("utf")), None)


def lacks_labels(table: Table, parts: Collection[str], label: str, labelled: bool) -> bool:
    """Whether this is a competition's test file, beside others that are `labelled`."""
    if not labelled or set(parts) != {"test"}:
        return False
    return label not in table.columns or not any(any(block.text.to_pylist()) for _, block in table.blocks([label]))


def columns_of(first: Table, tables: Sequence[Table], public: Sequence[np.ndarray] | None) -> list[str]:
    """Those of the `first` training table. Where rows name their own columns, private ones have no say."""
    if public is None or not first.keyed:
        return first.columns
    return sorted(set().union(*(table.columns_in(rows) for table, rows in zip(tables, public, strict=True))))

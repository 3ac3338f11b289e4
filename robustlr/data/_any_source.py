"""Tells from its files whether a source has labels, and gives it to the reader that it needs."""

import collections
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from robustlr.data._bare import bare_arrays, bare_pictures, bare_rows, unwrapped
from robustlr.data._cells import column_name
from robustlr.data._folders import read_folder
from robustlr.data._idx import is_idx
from robustlr.data._labels import spelling
from robustlr.data._listed import _lists
from robustlr.data._listed import _tables as tables_among
from robustlr.data._listing import Listing, list_pictures
from robustlr.data._lists import PictureList, is_mark
from robustlr.data._load import _are_filed, _are_strays, _tables, exists, holds_pictures, read_source
from robustlr.data._lookup import Lookup, are_stores, part_told
from robustlr.data._npz import is_archive_of_arrays, is_npz
from robustlr.data._source import Reading, Shard, data_files
from robustlr.data._table_files import Files, data_tables, lacks_labels
from robustlr.data._tables import first_columns, read_table, table_kind
from robustlr.data._tfds import PREFIX
from robustlr.runtime import as_path


def read_any(
    source: str | os.PathLike[str], reading: Reading, classes: Sequence[str], labels: list[str | None]
) -> tuple[list[Shard], bool]:
    """The shards, and whether they have labels. `labels` are the columns in which a table may have them."""
    is_named = source == "digits" or (isinstance(source, str) and source.startswith(PREFIX))
    if is_named or reading.names_columns or not exists(source):
        return read_source(source, reading), True
    path, kind = as_path(source), (reading.stored or {}).get("kind")
    if archives := _archives(path):
        shards = bare_arrays(path, archives, reading)
        return shards or read_source(source, reading), not shards
    if path.is_dir() and data_files(path, is_idx):
        return read_source(source, reading), True
    if path.is_dir() and kind != "table" and (found := _read_pictures(list_pictures(path), reading, classes)):
        return found
    if kind == "table" and path.is_dir() and not _tables(path):
        raise ValueError(f"This model takes a table, and {str(path)!r} holds none. Give one with the model's columns.")
    tables = _tables(path) if path.is_dir() or table_kind(path) else []
    if not tables or (kind != "table" and holds_pictures(os.fspath(source), reading)):
        return read_source(source, reading), True
    if kind == "picture":
        raise ValueError(
            f"This model takes pictures, and {str(path)!r} holds a table that names none. Give the pictures' folder, "
            "or an .npz file."
        )
    features = [feature["name"] for feature in (reading.stored or {}).get("features", ())]
    columns = [name for name in map(column_name, filter(None, [*labels, "label"])) if name not in features]
    if label := next((name for name in columns if _has_labels(tables, name, reading.encoding)), None):
        return read_source(source, dataclasses.replace(reading, label=label)), True
    return bare_rows(tables, features, columns, reading), False


def _archives(path: Path) -> Files:
    if not path.is_dir():
        return [(path, set())] if not table_kind(path) and (is_npz(path) or is_archive_of_arrays(path)) else []
    files = data_files(path, is_npz)
    return [] if files and _are_strays(path, files) else files


def _read_pictures(listing: Listing, reading: Reading, classes: Sequence[str]) -> tuple[list[Shard], bool] | None:
    """None if there are no pictures, or they only lie beside the tables that are the data."""
    if not listing.pictures:
        return None
    folder, count = listing.folder, _count_classes(listing.pictures, classes)
    tables = tables_among(listing)
    lists = _lists(folder, tables, Lookup(listing.pictures), reading, needed=count < 2) if tables else []
    if not (reading.stored or _are_filed(folder, listing, reading) or any(not each.numbered for each in lists)):
        return None
    if count > 1 or any(map(_offers_labels, lists)):
        return read_source(folder, reading), True
    return (read_folder(listing, reading), True) if count else (bare_pictures(listing, reading), False)


def _offers_labels(listed: PictureList) -> bool:
    """Whether it has a column of labels, or one of 0 and 1 for each class."""
    if listed.known_label() or len(listed.others) < 2:
        return bool(listed.others)
    cells = next(listed.table.blocks(listed.others))[1].text.to_pylist()
    return 2 * sum(is_mark(cell or "") for cell in cells) > len(cells)


def _count_classes(pictures: list[str], classes: Sequence[str]) -> int:
    """How many classes the folders stand for. A lone folder is one only if the model has a class of its name."""
    sizes = collections.Counter(os.path.dirname(name) for name in pictures)
    known = {spelling(step) for folder in sizes for step in folder.split("/")} & set(map(spelling, classes))
    inner = unwrapped(list(sizes))
    names = {steps[0] for steps in inner.values() if steps}
    if all(map(part_told, names)):
        names = {next((step for step in steps if not part_told(step)), "") for steps in inner.values()} - {""}
    if len(known) > 1 and len(sizes) > 1:
        return len(known)
    if len(names) > 1 and not are_stores(names):
        loose = sum(size for folder, size in sizes.items() if not inner[folder])
        return len(names) if 2 * loose < len(pictures) else 0
    named = sum(size for folder, size in sizes.items() if spelling(os.path.basename(folder)) in known)
    return int(2 * named > len(pictures))


def _has_labels(files: Files, label: str, encoding: str | None) -> bool:
    """A column that is empty throughout holds none."""
    having = (
        file for file, _ in data_tables(files, {label}, encoding) if label in first_columns(file, {label}, encoding)
    )
    return not all(lacks_labels(read_table(file, {label}, encoding=encoding), {"test"}, label, True) for file in having)

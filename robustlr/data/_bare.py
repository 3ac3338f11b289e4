"""Reads arrays, pictures and tables that have no labels."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from robustlr.data._columns import choose_columns, choose_features
from robustlr.data._dataset import UNLABELLED
from robustlr.data._features import _VERSION, read_unlabelled
from robustlr.data._folders import Example, left_out, picture_shards
from robustlr.data._inputs import is_words
from robustlr.data._listing import Listing
from robustlr.data._lookup import folder_part
from robustlr.data._marks import survey
from robustlr.data._npz import _check_size, read_arrays
from robustlr.data._numbers import number
from robustlr.data._source import PARTS, Reading, Shard, one_part, some
from robustlr.data._table_files import Files, code_page, data_tables, read_tables
from robustlr.options import MARKS


def _bare(part: str | None, x: Any, origin: str, preprocessing: dict[str, Any] | None, notes: Sequence[str]) -> Shard:
    return Shard(part, x, np.full(x.shape[:1], UNLABELLED, np.int32), origin, None, preprocessing, tuple(notes))


def bare_arrays(source: Path, files: Files, reading: Reading) -> list[Shard]:
    """None of them, if any file has labels."""
    reading.check_only("arrays")
    _check_size(source, [file for file, _ in files])
    shards = []
    for file, parts in files:
        arrays, names = read_arrays(file)
        if any(name.startswith("y") for name in arrays):
            return []
        if not (inputs := [name for name in arrays if name.startswith("x")]):
            raise ValueError(
                f"{str(file)!r} must hold the inputs as the array x, or as x_train and x_test; got "
                f"{', '.join(names) or 'none'}. Save them with numpy.savez(file, x=inputs)."
            )
        unused = [name for name in names if name.lower() not in arrays]
        note = "The arrays have no y, so there are no labels." + f" Left out: {some(unused)}." * bool(unused)
        for name in sorted(inputs):
            part = one_part(file, parts) if name == "x" else PARTS[name.removeprefix("x_")]
            shards.append(_bare(part, arrays[name], f"{name} of {str(file)!r}", None, [note]))
    return shards


def bare_pictures(listing: Listing, reading: Reading) -> list[Shard]:
    reading.check_only("a folder of pictures", "image_size", "stream", "ignore", "encoding")
    listing.check_none_is_lost()
    inner = unwrapped(list(set(map(os.path.dirname, listing.pictures))))
    parts = {folder: folder_part("/".join(steps))[0] for folder, steps in inner.items()}
    examples = [Example(name, "0", parts[os.path.dirname(name)]) for name in listing.pictures]
    strays = [example.name for example in examples if not example.part] if "train" in parts.values() else []
    notes = (
        "No folders or table give the pictures classes, so there are no labels.",
        *left_out(strays, "as in no split's folder", reading),
        *left_out(listing.others, "as no pictures", reading),
    )
    return picture_shards(listing.folder, [each for each in examples if each.part or not strays], reading, notes)


def bare_rows(files: Files, features: list[str], labels: list[str], reading: Reading) -> list[Shard]:
    reading.check_only("a table", "ignore", "include", "decimal", "encoding")
    chosen = data_tables(files, features, reading.encoding)
    preprocessing, notes = (reading.stored, []) if reading.stored else _plain_numbers(chosen, labels[0], reading)
    lacking = f"No column {labels[0]} holds labels" if labels else "No column holds labels"
    notes = [f"{lacking}, so there are none. --label names their column.", *notes]
    xs = []
    for file, _ in chosen:
        _, x, told = read_unlabelled(file, preprocessing, encoding=reading.encoding, decimal=reading.decimal)
        xs.append(x)
        notes += told
    if others := [file.name for file, parts in files if (file, parts) not in chosen]:
        notes.append(f"Left out, as no rows or in another format: {some(others)}.")
    return [
        _bare(one_part(file, parts), x, f"the rows of {str(file)!r}", preprocessing, notes)
        for (file, parts), x in zip(chosen, xs, strict=True)
    ]


def _plain_numbers(files: Files, label: str, reading: Reading) -> tuple[dict[str, Any], list[str]]:
    """The `preprocessing` that gives a model each column as it is, and notes."""
    tables = read_tables([file for file, _ in files], (), reading.encoding, private=False)
    for table in tables:
        numbered = table.columns == list(map(str, range(len(table.columns))))  # As pandas names them.
        if not numbered and all(any(number(name, mark) is not None for mark in MARKS) for name in table.columns):
            raise ValueError(f"{str(table.path)!r} has no header. Add a first line that names the columns.")
    first, rows = tables[0], [np.ones(len(table), bool) for table in tables]
    names, notes = choose_columns(first, tables, None, rows, label, reading)
    features = choose_features(tables, names, [survey(table, names) for table in tables], None, reading)
    if words := [feature["name"] for feature in features if is_words(feature)]:
        raise ValueError(
            f"{str(first.path)!r} has words in {some(words):.200}, and the model does not say how to read them. Write "
            "them as the numbers that it was trained on, leave them out with --ignore, or name the labels with --label."
        )
    preprocessing = {"kind": "table", "version": _VERSION, "features": features, "delimiter": first.delimiter}
    preprocessing |= {"encoding": code_page(tables), "new_words": False}
    return preprocessing, [f"The inputs are these columns, in this order: {some(names, 8)}.", *notes]


def unwrapped(folders: list[str]) -> dict[str, list[str]]:
    """The steps of each folder's path, less those that all share."""
    paths = {folder: folder.split("/") if folder else [] for folder in folders}
    levels = zip(*filter(None, paths.values()), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    return {folder: steps[shared:] for folder, steps in paths.items()}

"""Turns the columns of tables into features: numbers as they are, and words one-hot."""

import collections
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from robustlr.data._numbers import MARKS, is_missing, number, readings
from robustlr.data._source import Reading, Shard, one_part, some
from robustlr.data._tables import Table, check_has, column, column_name, label_name, read_table

LARGEST_TABLE = 2**29  # Bytes. Its cells take about ten times as much memory.
_MOST_CATEGORIES = 256
_ROW_NUMBERS = re.compile(r"id|idx|index|row|unnamed: \d+")

Feature = dict[str, Any]  # A column's `name`, and its `categories` or its `decimal` mark.


def read_features(files: list[tuple[Path, set[str]]], reading: Reading) -> list[Shard]:
    reading.check_only("a table", "label", "ignore", "decimal")
    label, ignored = column_name(reading.label or "label"), list(map(column_name, reading.ignore or ()))
    tables = [read_table(file, {label}, LARGEST_TABLE) for file, _ in files]
    parts = [one_part(file, named) for file, named in files]
    first = tables[parts.index("train") if "train" in parts else 0]
    check_has(first, label, " Name the target's column with --label.")
    for name in ignored:
        check_has(first, name)
    names = [name for name in first.columns if name not in (label, *ignored)]
    unused = [n for n in names if _ROW_NUMBERS.fullmatch(n) or all(is_missing(row.get(n)) for row in first.rows)]
    features = [_feature(tables, name, reading.decimal) for name in names if name not in unused]
    if not features:
        raise ValueError(f"{str(first.path)!r} has no column to learn from, only {', '.join(first.columns):.200}.")

    notes = [f"The target is the column {label}, and {len(features)} columns are features."]
    if words := [f"{feature['name']} ({len(feature['categories'])})" for feature in features if _is_words(feature)]:
        notes.append(f"One-hot, by their words: {some(words, 8)}.")
    if unused:
        notes.append(f"Left out, as row numbers or empty: {some(unused, 8)}.")
    xs, ys = [encode(table, features, reading.decimal) for table in tables], _labels(tables, label)
    preprocessing = {"kind": "table", "features": features}
    return [
        Shard(part, x, y, f"the rows of {str(table.path)!r}", None, preprocessing, (" ".join(notes),))
        for part, x, y, table in zip(parts, xs, ys, tables, strict=True)
    ]


def read_unlabelled(
    path: Path, preprocessing: dict[str, Any], *, encoding: str | None = None, decimal: str | None = None
) -> tuple[list[str], np.ndarray, tuple[str, ...]]:
    """The rows' names, their inputs as a run's `preprocessing` makes them, and notes."""
    features = preprocessing["features"]
    table = read_table(path, [feature["name"] for feature in features], LARGEST_TABLE, encoding=encoding)
    return [f"{path}:{line}" for line in table.lines], encode(table, features, decimal).astype(np.float32), ()


def encode(table: Table, features: Sequence[Feature], decimal: str | None = None) -> np.ndarray:
    """`[rows, inputs]`. Where a column's cells leave the decimal mark open, the file's other columns decide."""
    found = {f["name"]: _readings(table, f["name"]) for f in features if not _is_words(f)}
    proven = {min(ways) for ways in found.values() if len(ways) == 1}
    blocks = []
    for feature in features:
        if _is_words(feature):
            blocks.append(_one_hot(table, feature))
            continue
        ways = found[feature["name"]]
        mark = decimal or (min(proven) if len(proven) == 1 else feature["decimal"])
        if len(ways) > 1 and mark is None and (differ := ways["point"] != ways["comma"]).any():
            mark = _usual_mark(table, feature["name"], differ.argmax())
        blocks.append(ways.get(mark, ways[min(ways)])[:, None])
    return np.concatenate(blocks, 1)


def _is_words(feature: Feature) -> bool:
    return "categories" in feature


def _feature(tables: list[Table], name: str, decimal: str | None) -> Feature:
    counts = collections.Counter(cell for table in tables for cell in column(table, name, _cell))
    sample = [(cell, count) for cell, count in counts.most_common(1000) if not is_missing(cell)]
    marks = [{mark for mark in MARKS if number(cell, mark) is not None} for cell, _ in sample]
    if 2 * sum(count for (_, count), each in zip(sample, marks, strict=True) if each) > sum(n for _, n in sample):
        proven = {min(each) for each in marks if len(each) == 1}
        return {"name": name, "decimal": decimal or (min(proven) if len(proven) == 1 else None)}
    categories = sorted(set(map(_category, counts)))
    if len(categories) > min(_MOST_CATEGORIES, max(counts.total() // 2, 8)):
        raise ValueError(
            f"{str(tables[0].path)!r}: the column {name} has {len(categories):,} different texts, such as "
            f"{sample[0][0]!r:.40}. That is too many to be categories. Leave it out with --ignore, or turn it into "
            "numbers; `robustlr federate` learns from text."
        )
    return {"name": name, "categories": categories}


def _readings(table: Table, name: str) -> dict[str, np.ndarray]:
    cells = column(table, name, _cell)
    if ways := readings(cells):
        return ways
    faults = ([row for row, cell in enumerate(cells) if number(cell, mark) is None] for mark in MARKS)
    row = min(faults, key=len)[0]
    problem = "has no value" if is_missing(cells[row]) else "must be a number in the manner of its other rows"
    _refuse(table, name, row, problem, "Mend or remove the row, or leave the column out with --ignore")


def _usual_mark(table: Table, name: str, row: int) -> str:
    """For cells such as 1.234, in a file that shows no decimal mark beyond doubt."""
    if table.delimiter == ";" or any("," in str(cells[name]) for cells in table.rows):
        _refuse(table, name, row, "may have decimals or thousands", "Say which with --decimal point or comma")
    return "point"


def _one_hot(table: Table, feature: Feature) -> np.ndarray:
    known = {category: index for index, category in enumerate(feature["categories"])}
    indices = np.array([known.get(_category(cell), -1) for cell in column(table, feature["name"], _cell)])
    if indices.min() < 0:
        _refuse(table, feature["name"], indices.argmin(), "is new", f"Training had {some(list(known), 8)}")
    return np.eye(len(known))[indices]


def _labels(tables: list[Table], name: str) -> list[np.ndarray]:
    labels = [column(table, name, label_name) for table in tables]
    distinct = set().union(*labels)
    if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", label) for label in distinct):
        return [np.array(each, np.int64) for each in labels]
    if len(distinct) > 20 and all(any(number(label, mark) is not None for mark in MARKS) for label in distinct):
        raise ValueError(
            f"{str(tables[0].path)!r}: the target {name} has {len(distinct):,} different numbers, so it holds no "
            "classes. Bin it, or name another with --label; robustlr.multiindex does regression."
        )
    _check_spellings(tables, name, labels)
    return list(map(np.array, labels))


def _check_spellings(tables: list[Table], name: str, labels: list[list[str]]) -> None:
    """Refuses classes that are one word typed in two ways. Single letters may differ in case."""
    usual: dict[str, str] = {}
    for label, _ in collections.Counter(label for each in labels for label in each).most_common():
        first = usual.setdefault(_category(label).rstrip("."), label)
        if label != first and max(len(label), len(first)) > 1:
            table, own = next(pair for pair in zip(tables, labels, strict=True) if label in pair[1])
            _refuse(table, name, own.index(label), f"is {first!r:.40} in other rows", "Spell each class in one way")


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        raise TypeError("a number or a word")
    return str(value) if isinstance(value, bool) else value


def _category(cell: Any) -> str:
    return "" if cell is None else " ".join(unicodedata.normalize("NFKC", str(cell)).casefold().split())


def _refuse(table: Table, name: str, row: Any, problem: str, remedy: str) -> NoReturn:
    cell = table.rows[row][name]
    raise ValueError(f"{str(table.path)!r}, line {table.lines[row]}: {name} {problem}, got {cell!r:.60}. {remedy}.")

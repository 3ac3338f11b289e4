"""Chooses the features of labelled tables, and reads new rows as a run's were read."""

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from robustlr.data._assemble import meanings, public_masks
from robustlr.data._cells import LARGEST_TABLE as LARGEST_TABLE
from robustlr.data._identifiers import counts_rows, is_identifier
from robustlr.data._inputs import Feature, category, check_size, fill, inputs_of, is_words, starts, words_in
from robustlr.data._labels import LONGEST_LABEL
from robustlr.data._marks import Habit, Survey, choose_marks, columns_with_values, only_mark, survey
from robustlr.data._source import Reading, Shard, one_part, some
from robustlr.data._table_files import (
    Files,
    code_page,
    columns_of,
    data_tables,
    lacks_labels,
    read_tables,
    relative_name,
)
from robustlr.data._tables import Table, check_has, column_name, read_table
from robustlr.data._targets import check_are_classes, read_labels

_VERSION = 2  # Of `preprocessing`. The first has no such key, and its runs are read by its rules.
_MOST_CATEGORIES = 256

Masks = Sequence[np.ndarray | None]  # Some rows of each table. None is all of them.
Surveys = list[dict[str, Survey]]  # For each table, by column.


def read_features(files: Files, reading: Reading) -> list[Shard]:
    reading.check_only("a table", "label", "ignore", "include", "decimal", "encoding")
    stored = reading.stored if reading.stored and reading.stored.get("kind") == "table" else None
    first_version = stored is not None and "version" not in stored
    label = column_name(reading.label or "label")
    tables, parts = _labelled_tables(data_tables(files, one_format=first_version), label, reading)
    first = tables[parts.index("train") if "train" in parts else 0]
    check_has(first, label, " Name the target's column with --label.")
    public = public_masks(reading.public, parts, list(map(len, tables))) if reading.public else None
    ys, classes = read_labels(tables, label, public, as_typed=lambda _: first_version)
    check_are_classes(first, label, classes)

    # Statistics come from the public rows under a budget, and else from those for training.
    meant = meanings(parts) if "train" in meanings(parts) else ["train"] * len(parts)
    typical = public or [np.full(len(table), part == "train") for table, part in zip(tables, meant, strict=True)]
    if stored:
        names, notes = [feature["name"] for feature in stored["features"]], []
    else:
        names, notes = _chosen_columns(first, tables, public, typical, label, reading)
    own = [survey(table, names) for table in tables]
    shown = own if public is None or first_version else _surveys(tables, names, public, own)
    preprocessing = stored or {
        "kind": "table",
        "version": _VERSION,
        "features": _features(tables, names, shown, public, reading.decimal),
        "delimiter": first.delimiter,
        "encoding": code_page(tables),
        "new_words": public is not None,
    }

    features = preprocessing["features"]
    check_size(tables, features)
    xs = []
    for place, table in enumerate(tables):
        habits = _habits(table, tables, features, shown, first_version)
        marks = choose_marks(table, own[place], habits, reading.decimal, shown[place])
        xs.append(inputs_of(table, features, marks, new_words=public is not None))
    if not stored:
        _add_fills(features, xs, typical)
    filled = collections.Counter[str]()
    for table, x, rows in zip(tables, xs, public or [None] * len(xs), strict=True):
        filled.update(fill(table, x, features, rows))

    notes = [*_summary(label, features), *notes, *_filled_note(filled, " of the public rows" * bool(public))]
    if not public:
        notes += _open_notes(files, tables, features, xs[tables.index(first)], reading)
    return [
        Shard(
            part,
            x,
            y,
            f"the rows of {str(table.path)!r}",
            np.array(classes),
            preprocessing,
            (" ".join(notes),),
            told_by=relative_name(table.path, files) if part else None,
        )
        for part, x, y, table in zip(parts, xs, ys, tables, strict=True)
    ]


def read_unlabelled(
    path: Path, preprocessing: dict[str, Any], *, encoding: str | None = None, decimal: str | None = None
) -> tuple[list[str], np.ndarray, tuple[str, ...]]:
    """The rows' names, their inputs as a run's `preprocessing` makes them, and notes."""
    names = [feature["name"] for feature in preprocessing["features"]]
    table = read_table(path, names, encoding=encoding, likely_encoding=preprocessing.get("encoding"))
    x, notes = _as_in_training(table, preprocessing, decimal)
    return [f"{path}:{line}" for line in table.lines.tolist()], x, notes


def encode(table: Table, features: list[Feature]) -> np.ndarray:
    return _as_in_training(table, {"features": features}, None)[0]


def _as_in_training(
    table: Table, preprocessing: dict[str, Any], decimal: str | None
) -> tuple[np.ndarray, tuple[str, ...]]:
    features, path = preprocessing["features"], table.path
    names = [feature["name"] for feature in features]
    check_size([table], features)
    # Thousands are assumed only where training had them, in a file with this delimiter. The first version did not say.
    alike = table.delimiter == preprocessing.get("delimiter", ";")
    habits = {
        feature["name"]: Habit(feature["decimal"], alike and feature.get("grouped", feature["decimal"] == "comma"))
        for feature in features
        if not is_words(feature)
    }
    marks = choose_marks(table, survey(table, names), habits, decimal)
    x = inputs_of(table, features, marks, new_words=preprocessing.get("new_words", False))
    notes = _filled_note(fill(table, x, features), f" of {str(path)!r}")
    first = starts(features)
    words = {feature["name"]: x[:, first[n] : first[n + 1]] for n, feature in enumerate(features) if is_words(feature)}
    if new := [name for name, inputs in words.items() if not inputs.any(1).all()]:
        notes.append(f"Words that the run does not know count as no category, in {some(new, 8)} of {str(path)!r}.")
    return x, tuple(notes)


def _labelled_tables(files: Files, label: str, reading: Reading) -> tuple[list[Table], list[str | None]]:
    tables = read_tables([file for file, _ in files], {label}, reading.encoding, reading.public is not None)
    trains = any(named == {"train"} for _, named in files)
    kept = [
        (t, named) for t, (_, named) in zip(tables, files, strict=True) if not lacks_labels(t, named, label, trains)
    ]
    return [table for table, _ in kept], [one_part(table.path, named) for table, named in kept]


def _chosen_columns(
    first: Table,
    tables: list[Table],
    public: list[np.ndarray] | None,
    typical: list[np.ndarray],
    label: str,
    reading: Reading,
) -> tuple[list[str], list[str]]:
    """Those that are features, and notes on the others."""
    ignored, included = (set(map(column_name, names or ())) for names in (reading.ignore, reading.include))
    for name in sorted(ignored | included):
        check_has(first, name)
    if both := included & {label, *ignored}:
        raise ValueError(f"--include names {min(both)!r}, which is the target or is given to --ignore. Leave one out.")
    names = [name for name in columns_of(first, tables, public) if name != label and name not in ignored]
    ids = [name for name in names if name not in included and is_identifier(name, tables, typical)]
    names = [name for name in names if name not in ids]
    used = set().union(*(columns_with_values(table, names, rows) for table, rows in zip(tables, typical, strict=True)))
    notes = [f"Left out, as identifiers: {some(ids, 8)}. --include keeps one."] * bool(ids)
    if empty := [name for name in names if name not in used]:
        notes.append(f"Left out, as empty: {some(empty, 8)}.")
    if not used:
        had = f"{', '.join(first.columns):.200}"
        raise ValueError(" ".join([f"{str(first.path)!r} has no column to learn from, only {had}.", *notes]))
    return [name for name in names if name in used], notes


def _surveys(tables: list[Table], names: list[str], masks: list[np.ndarray], whole: Surveys) -> Surveys:
    return [
        own if rows.all() else survey(table, names, rows) for table, rows, own in zip(tables, masks, whole, strict=True)
    ]


def _features(
    tables: list[Table], names: list[str], shown: Surveys, public: Masks | None, decimal: str | None
) -> list[Feature]:
    """A column is of numbers if most of its values are."""
    words = [name for name in names if sum(2 * each[name].numbers - each[name].filled for each in shown) <= 0]
    categories = _categories(tables, words, public or [None] * len(tables))
    features: list[Feature] = []
    for name in names:
        if name in categories:
            features.append({"name": name, "categories": sorted(categories[name])})
            continue
        mark = decimal or only_mark([each[name] for each in shown])
        grouped = mark is not None and any(each[name].doubts.keys() - {mark} for each in shown)
        features.append({"name": name, "decimal": mark, "grouped": grouped})
    return features


def _categories(tables: list[Table], names: list[str], masks: Masks) -> dict[str, set[str]]:
    count = sum(
        len(table) if rows is None else np.count_nonzero(rows) for table, rows in zip(tables, masks, strict=True)
    )
    most, found = min(_MOST_CATEGORIES, max(count // 2, 8)), [set[str]() for _ in names]
    for table, rows in zip(tables, masks, strict=True):
        for span, block in table.blocks(names) if rows is None or rows.any() else ():
            for column, text in words_in(block, slice(None) if rows is None else rows[span])[0]:
                found[column].add(word := category(text))
                if len(found[column]) > most or len(word) > LONGEST_LABEL:
                    problem = f"over {most} different texts" if len(word) <= LONGEST_LABEL else "very long texts"
                    raise ValueError(
                        f"{str(table.path)!r}: the column {names[column]:.60} has {problem}, such as {text!r:.40}, so "
                        "they are no categories. Leave it out with --ignore, or turn it into numbers; `robustlr "
                        "federate` learns from text."
                    )
    return dict(zip(names, found, strict=True))


def _habits(
    table: Table, tables: list[Table], features: list[Feature], shown: Surveys, first_version: bool
) -> dict[str, Habit]:
    """Files of one source that have one delimiter were saved alike. The first version took all to be."""
    alike = [
        each for other, each in zip(tables, shown, strict=True) if first_version or other.delimiter == table.delimiter
    ]
    habits = {}
    for name, mark in ((feature["name"], feature["decimal"]) for feature in features if not is_words(feature)):
        shared = only_mark([each[name] for each in alike])
        habits[name] = Habit(shared or mark, shared is not None)
    return habits


def _add_fills(features: list[Feature], xs: list[np.ndarray], typical: Sequence[np.ndarray]) -> None:
    """Every column of numbers gets its median, as the rows to predict may have gaps where these have none."""
    for feature, place in zip(features, starts(features), strict=False):
        if not is_words(feature):
            values = np.concatenate([x[:, place][rows] for x, rows in zip(xs, typical, strict=True)])
            if len(values := values[~np.isnan(values)]):
                middle = (len(values) - 1) // 2  # The lower of two, so that a column of 0 and 1 is filled with one.
                values.partition(middle)
                feature["fill"] = float(values[middle])


def _summary(label: str, features: list[Feature]) -> list[str]:
    notes = [f"The target is the column {label}, and {len(features)} columns are features."]
    if words := [f"{feature['name']} ({len(feature['categories'])})" for feature in features if is_words(feature)]:
        notes.append(f"One-hot, by their words: {some(words, 8)}.")
    return notes


def _filled_note(counts: dict[str, int], whose: str) -> list[str]:
    listed = some([f"{name} ({count:,})" for name, count in counts.items()], 8)
    return [f"Empty cells{whose}, filled with their column's median: {listed}."] * bool(counts)


def _open_notes(
    files: Files, tables: list[Table], features: list[Feature], x: np.ndarray, reading: Reading
) -> list[str]:
    """What may be said only where no row is private."""
    notes, read, counting = [], {table.path for table in tables}, counts_rows(x)
    if names := [
        feature["name"] for feature, place in zip(features, starts(features), strict=False) if counting[place]
    ]:
        notes.append(f"Kept, although they count up row by row: {some(names)}. --ignore leaves one out.")
    if reading.encoding is None and (guess := code_page(tables)):
        notes.append(f"The text is read as {guess}; --encoding names another.")
    if others := [file.name for file, _ in files if file not in read]:
        notes.append(f"Left out, as no labelled rows or in another format: {some(others)}.")
    return notes

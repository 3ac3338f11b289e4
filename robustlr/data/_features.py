"""Reads labelled tables as features, and new rows as a run's were read."""

import collections
from pathlib import Path
from typing import Any

import numpy as np

from robustlr.data._assemble import meanings, public_masks
from robustlr.data._cells import column_name, lean_memory
from robustlr.data._columns import Surveys, add_fills, choose_columns, choose_features
from robustlr.data._identifiers import counts_rows
from robustlr.data._inputs import (
    Feature,
    SizeWatch,
    check_size,
    fill,
    inputs_of,
    is_words,
    starts,
)
from robustlr.data._marks import Habit, choose_marks, has_groups, only_mark, survey
from robustlr.data._people import check_is_unused, read_people
from robustlr.data._quantities import is_quantity
from robustlr.data._source import Reading, Shard, one_part, some
from robustlr.data._table_files import (
    Files,
    code_page,
    data_tables,
    lacks_labels,
    read_tables,
    relative_name,
)
from robustlr.data._tables import Table, check_has, read_table
from robustlr.data._targets import check_are_classes, read_labels

_VERSION = 2  # Of `preprocessing`. The first has no such key, and its runs are read by its rules.


@lean_memory()
def read_features(files: Files, reading: Reading) -> list[Shard]:
    reading.check_only("a table", "label", "ignore", "include", "decimal", "encoding", "person_column")
    stored = reading.stored if reading.stored and reading.stored.get("kind") == "table" else None
    first_version = stored is not None and "version" not in stored
    label = column_name(reading.label or "label")
    chosen = data_tables(files, {label}, reading.encoding, one_format=first_version)
    tables, parts = _labelled_tables(chosen, label, reading)
    first = tables[parts.index("train") if "train" in parts else 0]
    check_has(first, label, " Name the target's column with --label.")
    people = _people(tables, parts, label, reading)
    owners = None if people is None else np.concatenate(people)
    public = public_masks(reading.public, parts, list(map(len, tables)), owners) if reading.public else None

    # Statistics come from the public rows under a budget, and else from those for training.
    meant = meanings(parts) if "train" in meanings(parts) else ["train"] * len(parts)
    typical = public or [np.full(len(table), part == "train") for table, part in zip(tables, meant, strict=True)]
    target = [label] if is_quantity(tables, label, typical, reading.quantity) else []
    ys, classes = ([], []) if target else read_labels(tables, label, public, as_typed=lambda _: first_version)
    check_are_classes(first, label, classes)
    notes: list[str]
    if stored:
        names, notes = [feature["name"] for feature in stored["features"]], []
    else:
        names, notes = choose_columns(first, tables, public, typical, label, reading)
    own = [survey(table, names + target) for table in tables]
    shown = own if public is None or first_version else _surveys(tables, names + target, public, own)
    preprocessing = stored or {
        "kind": "table",
        "version": _VERSION,
        "features": choose_features(tables, names, shown, public, reading),
        "delimiter": first.delimiter,
        "encoding": code_page(tables),
        "new_words": public is not None,
    }

    features = preprocessing["features"]
    check_size(tables, features)
    quantity = [{"name": name, "decimal": reading.decimal} for name in target]
    xs = []
    for place, table in enumerate(tables):
        habits = _habits(table, tables, features + quantity, shown, first_version)
        marks = choose_marks(table, own[place], habits, reading.decimal, shown[place], label)
        xs.append(inputs_of(table, features, marks, new_words=public is not None))
        if target:
            fill(table, y := inputs_of(table, quantity, marks, new_words=False), quantity)  # Refuses an empty cell.
            ys.append(y[:, 0])
    if not stored:
        add_fills(features, xs, typical)
    filled = collections.Counter[str]()
    for place, table in enumerate(tables):
        filled.update(fill(table, xs[place], features, public[place] if public else None))

    notes = [*_summary(label, features), *notes, *_filled_note(filled, " of the public rows" * bool(public))]
    if not public:
        notes += _open_notes(files, tables, features, xs[tables.index(first)], reading)
    return [
        Shard(
            part,
            x,
            y,
            f"the rows of {str(table.path)!r}",
            None if target else np.array(classes),
            preprocessing,
            (" ".join(notes),),
            told_by=relative_name(table.path, files) if part else None,
            target=label if target else None,
            people=None if people is None else people[place],
        )
        for place, (part, x, y, table) in enumerate(zip(parts, xs, ys, tables, strict=True))
    ]


@lean_memory()
def read_unlabelled(
    path: Path, preprocessing: dict[str, Any], *, encoding: str | None = None, decimal: str | None = None
) -> tuple[list[str], np.ndarray, tuple[str, ...]]:
    """The rows' names, their inputs as a run's `preprocessing` makes them, and notes."""
    features = preprocessing["features"]
    names = [feature["name"] for feature in features]
    table = read_table(path, names, encoding=encoding, likely_encoding=preprocessing.get("encoding"))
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
    return [f"{path}:{line}" for line in table.lines.tolist()], x, tuple(notes)


def _labelled_tables(files: Files, label: str, reading: Reading) -> tuple[list[Table], list[str | None]]:
    others = {label, *map(column_name, [*(reading.ignore or ()), reading.person_column or label])}
    watch = None if reading.public or reading.stored else SizeWatch(others)
    tables = read_tables([file for file, _ in files], {label}, reading.encoding, reading.public is not None, watch)
    trains = any(named == {"train"} for _, named in files)
    pairs = zip(tables, (named for _, named in files), strict=True)
    kept = [(table, named) for table, named in pairs if not lacks_labels(table, named, label, trains)]
    return [table for table, _ in kept], [one_part(table.path, named) for table, named in kept]


def _people(tables: list[Table], parts: list[str | None], label: str, reading: Reading) -> list[np.ndarray] | None:
    if reading.person_column is None:
        return None
    features = [feature["name"] for feature in (reading.stored or {}).get("features", ())]
    check_is_unused(reading.person_column, [label, *features, *(reading.include or ())])
    return read_people(tables, reading.person_column, parts)


def _surveys(tables: list[Table], names: list[str], masks: list[np.ndarray], whole: Surveys) -> Surveys:
    return [
        own if rows.all() else survey(table, names, rows) for table, rows, own in zip(tables, masks, whole, strict=True)
    ]


def _habits(
    table: Table, tables: list[Table], features: list[Feature], shown: Surveys, first_version: bool
) -> dict[str, Habit]:
    """Thousands are assumed where files with this delimiter have them. The first version assumed them in all."""
    alike = [
        each for other, each in zip(tables, shown, strict=True) if first_version or other.delimiter == table.delimiter
    ]
    habits = {}
    for name, mark in ((feature["name"], feature["decimal"]) for feature in features if not is_words(feature)):
        shared = only_mark([each[name] for each in alike])
        proofs = [each[name] for each in alike if each[name].mark]
        groups = shared is not None and (first_version or has_groups(proofs, shared))
        habits[name] = Habit(shared or mark, groups)
    return habits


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
    notes, read, counting = [], {table.path for table in tables}, counts_rows(x)[starts(features)[:-1]]
    if names := [feature["name"] for feature, counts in zip(features, counting, strict=True) if counts]:
        notes.append(f"Kept, although they count up row by row: {some(names)}. --ignore leaves one out.")
    if reading.encoding is None and (guess := code_page(tables)):
        notes.append(f"The text is read as {guess}; --encoding names another.")
    if others := [file.name for file, _ in files if file not in read]:
        notes.append(f"Left out, as no labelled rows or in another format: {some(others)}.")
    return notes

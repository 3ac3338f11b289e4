"""Reads the column of labels of some tables, by the rule for labels."""

import collections
import re
from collections.abc import Callable, Sequence

import numpy as np

from robustlr.data._cells import NESTED
from robustlr.data._labels import LONGEST_LABEL, check_class_count, class_names
from robustlr.data._numbers import number
from robustlr.data._tables import Table, label_name
from robustlr.options import MARKS

_MOST_FRACTIONS = 20


def read_labels(
    tables: Sequence[Table], name: str, public: Sequence[np.ndarray] | None, as_typed: Callable[[set[str]], bool]
) -> tuple[list[np.ndarray], list[str]]:
    """Each table's class indices, and the classes: whole numbers by size, and others as text.

    `as_typed` says of the labels whether a stored run has each of them as a class.
    """
    numbers: dict[str, int] = {}

    def where(label: str) -> str:
        table, own = next(pair for pair in zip(tables, indices, strict=True) if numbers[label] in pair[1])
        return f"{str(table.path)!r}, line {table.lines[np.argmax(own == numbers[label])]}"

    indices = [_numbered(table, name, numbers) for table in tables]
    labels, counts = list(numbers), collections.Counter[str]()
    for own in indices:
        counts.update(dict(zip(labels, np.bincount(own, minlength=len(labels)).tolist(), strict=True)))
    shown = None
    if public is not None:
        shown = {labels[n] for own, rows in zip(indices, public, strict=True) for n in np.unique(own[rows])}
    names = {label: label for label in labels} if as_typed(set(labels)) else class_names(counts, where, shown)
    classes = sorted(set(names.values()))
    if are_whole(classes):
        classes.sort(key=int)
    order = {label: place for place, label in enumerate(classes)}
    renumbered = np.array([order[names[label]] for label in labels], np.int32)
    return [renumbered[own] for own in indices], classes


def _numbered(table: Table, name: str, numbers: dict[str, int]) -> np.ndarray:
    """The number of each row's label. New labels are added to `numbers`."""
    found = np.empty(len(table), np.int32)
    for span, block in table.blocks([name]):
        texts, (indices,) = block.distinct()
        typed = [text.strip() for text in texts.to_pylist()]
        lengths = np.array(list(map(len, typed)))[indices]
        for rows, problem in (
            ((lengths == 0) | (block.kinds[0] == NESTED), "must be a word or a number"),
            (lengths > LONGEST_LABEL, f"must be at most {LONGEST_LABEL:,} characters long, the limit"),
        ):
            if rows.any():
                table.refuse(name, span.start + rows.argmax(), problem, "Mend or remove the row")
        found[span] = np.array([numbers.setdefault(label_name(text), len(numbers)) for text in typed])[indices]
        check_class_count(len(numbers), repr(str(table.path)))
    return found


def are_whole(labels: Sequence[str]) -> bool:
    return all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", label) for label in labels)


def check_are_classes(table: Table, name: str, classes: Sequence[str]) -> None:
    are_numbers = all(any(number(label, mark) is not None for mark in MARKS) for label in classes)
    if len(classes) > _MOST_FRACTIONS and are_numbers and not are_whole(classes):
        raise ValueError(
            f"{str(table.path)!r}: the target {name} has {len(classes):,} different numbers, so it holds no "
            "classes. Bin it, or name another with --label. For a table, "
            "`robustlr train --task regression` predicts such numbers."
        )

"""Surveys the cells of a table's columns, and decides by which decimal mark each is read."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from robustlr.data._cells import NESTED
from robustlr.data._numbers import are_missing, readings
from robustlr.data._tables import Table
from robustlr.options import MARKS

_NO_ROW = np.iinfo(np.int64).max


@dataclasses.dataclass
class Survey:
    """What some rows of one column hold.

    Attributes:
        filled, numbers: The cells that have a value, and those that are numbers with some mark.
        faults: For each mark, the cells with a value that are no numbers with it, and the first one's row.
        doubts: For each mark, the first row whose cell, such as 1.234, has that mark's sign and two readings.
    """

    filled: int
    numbers: int
    faults: dict[str, tuple[int, int]]
    doubts: dict[str, int]

    @property
    def marks(self) -> list[str]:
        """Those with which all cells are numbers."""
        return [mark for mark in MARKS if mark not in self.faults]

    @property
    def mark(self) -> str | None:
        return self.marks[0] if len(self.marks) == 1 else None


class Habit(NamedTuple):
    """How other files write a column: their decimal mark, and whether this one may be taken to group thousands too."""

    mark: str | None
    groups: bool


def survey(table: Table, names: Sequence[str], rows: np.ndarray | None = None) -> dict[str, Survey]:
    """Of all rows, or of those in a mask."""
    filled, numbers, faults = np.zeros(len(names), int), np.zeros(len(names), int), np.zeros((2, len(names)), int)
    first_fault, first_doubt = np.full((2, 2, len(names)), _NO_ROW)
    for span, block in table.blocks(names) if rows is None or rows.any() else ():
        if (nested := np.argwhere(block.kinds == NESTED)).size:
            problem, remedy = "must be a number or a word", "Leave the column out with --ignore"
            table.refuse(names[nested[0, 0]], span.start + nested[0, 1], problem, remedy)
        values, missing = readings(block)
        counted = ~missing if rows is None else ~missing & rows[span]
        unread, sizes = np.isnan(values) & counted, np.abs(values)
        filled += counted.sum(1)
        numbers += (counted & ~unread.all(0)).sum(1)
        faults += unread.sum(2)
        # A sign that is taken for the decimal mark gives the smaller reading.
        for first, flags in ((first_fault, unread), (first_doubt, (sizes < sizes[::-1]) & counted)):
            np.minimum(first, np.where(flags.any(2), span.start + flags.argmax(2), _NO_ROW), out=first)
    return {
        name: Survey(
            int(filled[n]),
            int(numbers[n]),
            {mark: (faults[m, n], first_fault[m, n]) for m, mark in enumerate(MARKS) if faults[m, n]},
            {mark: first_doubt[m, n] for m, mark in enumerate(MARKS) if first_doubt[m, n] != _NO_ROW},
        )
        for n, name in enumerate(names)
    }


def columns_with_values(table: Table, names: Sequence[str], rows: np.ndarray) -> set[str]:
    """Those of `names` that are not empty in the rows of a mask."""
    had = set(table.columns)
    names = [name for name in names if name in had and rows.any()]
    used = np.zeros(len(names), bool)
    for span, block in table.blocks(names):
        texts, indices = block.select(empty := np.flatnonzero(~used)).distinct()
        used[empty] = (~are_missing(texts)[indices] & rows[span]).any(1)
        if used.all():
            break
    return {name for name, has in zip(names, used, strict=True) if has}


def only_mark(surveys: Sequence[Survey]) -> str | None:
    """The mark that some of these prove, unless others prove the other."""
    proven = {each.mark for each in surveys} - {None}
    return proven.pop() if len(proven) == 1 else None


def has_groups(surveys: Sequence[Survey], mark: str) -> bool:
    """Whether some cell with two readings has thousands, if it is read with that mark."""
    return any(each.doubts.keys() - {mark} for each in surveys)


def choose_marks(
    table: Table,
    own: dict[str, Survey],
    habits: dict[str, Habit],
    decimal: str | None,
    public: dict[str, Survey] | None = None,
    target: str | None = None,
) -> dict[str, str]:
    """The mark of each column of numbers, which are those in `habits`.

    A cell with two readings is decided by its column, by the user's `decimal`, by the file's other columns, and
    last by custom. Under a budget only the file's `public` rows decide, and the others can only bring a refusal.
    """
    shown = own if public is None else public
    in_file, in_shown = (only_mark([surveys[name] for name in habits]) for surveys in (own, shown))
    marks = {}
    for name, habit in habits.items():
        if not own[name].marks:
            remedy = "Mend or remove the row" + ", or leave the column out with --ignore" * (name != target)
            _, row = min(own[name].faults.values())
            table.refuse(name, row, "must be a number in the manner of its other rows", remedy)
        if not (doubts := own[name].doubts):
            marks[name] = own[name].marks[0]
            continue
        customary = {_by_custom(sign, table.delimiter, habit) for sign in doubts}
        mark = shown[name].mark or decimal or in_shown or (customary.pop() if len(customary) == 1 else None)
        if mark is None or mark != (own[name].mark or decimal or in_file or mark):
            remedy = "Say which with --decimal point or comma"
            table.refuse(name, min(doubts.values()), "may have decimals or thousands", remedy)
        marks[name] = mark
    return marks


def _by_custom(sign: str, delimiter: str | None, habit: Habit) -> str | None:
    """The mark by which to read cells with the `sign` of that mark, in a file that proves none."""
    if habit.groups or habit.mark == sign:
        return habit.mark
    if sign == "comma":
        return "point" if habit.mark and delimiter == "," else None
    return "point" if delimiter in (",", None) or (habit.mark is None and delimiter != ";") else None

"""Tells whether a table lists pictures, and which of its columns hold their names and labels."""

import dataclasses
import itertools
import re
from collections.abc import Iterable
from pathlib import Path

from robustlr.data._cells import column_name
from robustlr.data._labels import plain_label
from robustlr.data._listing import suffix
from robustlr.data._lookup import Lookup, part_told
from robustlr.data._picture_files import SUFFIXES
from robustlr.data._source import PARTS, Reading
from robustlr.data._tables import Table, cell_text, cells, column, read_table

_FILE_WORDS = re.compile(r"image|img|file|path|photo|picture|scan")
_ID_WORDS = re.compile(r"id$|^id[\W_]|name|key|code|number")
_LABELS = [r"labels?", r"(label|class|category)[ _]?name", r"class|category|target", r"(label|class|category)[ _]?id"]
_SPLIT = re.compile(r"split|(sub|data ?)?set|partition|usage")
_BOOKKEEPING = re.compile(r"id|idx|index|row|unnamed: \d+|k?fold|width|height|url|")
_SAMPLED_ROWS, _SAMPLED_COLUMNS = 200, 32


@dataclasses.dataclass(frozen=True)
class PictureList:
    """A table with a column of pictures' names.

    Attributes:
        name: Its path within the source.
        part: The one that its path tells.
        names: That column.
        sample: Some of the pictures that it names.
        numbered: Whether only bare numbers suggest that they are names.
        splits: The column that tells each row's part.
        others: The columns that might be labels.
        voters: Which rows are sampled, if not simply the first.
    """

    table: Table
    name: str
    part: str | None
    names: str
    sample: set[str]
    numbered: bool
    splits: str | None
    others: list[str]
    voters: list[bool] | None

    @property
    def home(self) -> str:
        return self.name[: self.name.rfind("/") + 1]

    def known_label(self) -> str | None:
        return next((name for known in _LABELS for name in self.others if re.fullmatch(known, name)), None)

    def texts(self, name: str) -> list[str]:
        return column(self.table, name, _one_text)

    def place(self, row: int) -> str:
        return f"{str(self.table.path)!r}, line {self.table.lines[row]}"


def as_list(file: Path, name: str, lookup: Lookup, reading: Reading) -> PictureList | None:
    """None if no column names pictures. `name` is the file's path within the source."""
    expected = {column_name(reading.label or "label")}
    table = read_table(file, expected, encoding=reading.encoding, private=reading.public is not None)
    ignored = set(map(column_name, reading.ignore or ()))
    person = None if reading.person_column is None else column_name(reading.person_column)
    voters = _first_of_each(table, person) if person and person in table.columns else None
    part = next(filter(None, map(part_told, reversed(name.split("/")))), None)
    columns = [each for each in table.columns if each not in ignored and each != person]
    ranked = sorted(columns, key=lambda each: (not _FILE_WORDS.search(each), not _ID_WORDS.search(each)))
    samples = {each: _sample(table, each, voters) for each in ranked[:_SAMPLED_COLUMNS]}
    for names in sorted(samples, key=lambda each: not _mostly([suffix(cell) in SUFFIXES for cell in samples[each]])):
        sample = samples[names]
        numbered = _mostly([cell.replace(".", "").isdigit() for cell in sample]) and not _FILE_WORDS.search(names)
        if names in expected or (numbered and not _ID_WORDS.search(names)):
            continue
        found = {each[0] for cell in sample if (each := lookup.candidates(cell, "", part))}
        # Where the cells are plainly files, those that are missing get named.
        if 2 * len(found) > len(sample) or (found and _mostly([suffix(cell) in SUFFIXES for cell in sample])):
            break
    else:
        return None
    splits = next((each for each in samples if _SPLIT.fullmatch(each) and _tells_parts(samples[each])), None)
    others = [each for each in columns if each not in (names, splits) and not _BOOKKEEPING.fullmatch(each)]
    return PictureList(table, name, part, names, found, numbered, splits, others, voters)


def label_columns(lists: list[PictureList], asked: str | None) -> list[str]:
    """One column, or one for each class. Those of the training table count."""
    lists = sorted(lists, key=lambda each: each.part not in ("train", None))
    if asked is not None:
        found = [column_name(asked)] * any(column_name(asked) in each.table.columns for each in lists)
    elif known := next(filter(None, (each.known_label() for each in lists)), None):
        found = [known]
    else:
        first = next((each for each in lists if each.others), lists[0])
        marks = all(
            _mostly([is_mark(cell) for cell in _sample(first.table, name, first.voters)]) for name in first.others
        )
        found = first.others if len(first.others) == 1 or marks else []
    if not found:
        raise ValueError(
            f"{str(lists[0].table.path)!r} names pictures, and has no column {asked or 'label'!r}, only "
            f"{', '.join(lists[0].table.columns):.200}. Name the column of their classes with --label."
        )
    return found


def is_mark(cell: str) -> bool:
    return re.fullmatch(r"[01]([.,]0+)?", cell) is not None


def _tells_parts(sample: list[str]) -> bool:
    return _mostly([cell.lower() in PARTS for cell in sample])


def _first_of_each(table: Table, person: str) -> list[bool]:
    """A person has one say in what the columns are, however many rows they have."""
    names = [plain_label(text) for _, block in table.blocks([person]) for text in block.text.to_pylist()]
    firsts: dict[str, int] = {}
    return [firsts.setdefault(name, row) == row for row, name in enumerate(names)]


def _sample(table: Table, name: str, voters: Iterable[bool] | None) -> list[str]:
    try:
        texts = itertools.compress(cells(table, name, cell_text), voters or itertools.repeat(True))
        return list(itertools.islice(texts, _SAMPLED_ROWS))
    except ValueError:  # A list, or a key that some rows of a JSON file lack.
        return []


def _one_text(value: object) -> str:
    try:
        return cell_text(value).strip()
    except TypeError:
        raise TypeError("one word or number") from None


def _mostly(truths: list[bool]) -> bool:
    """One row cannot turn a column that is all one way, so under a budget it can bring about only a refusal."""
    return 2 * sum(truths) > len(truths)

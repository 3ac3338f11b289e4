"""Reads CSV and TSV files with pandas, once their header, delimiter and manner of quoting are known."""

import collections
import csv
import io
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from robustlr.data._cells import (
    BLOCK_CELLS,
    LONGEST_CELL,
    LONGEST_LINE,
    MOST_COLUMNS,
    TEXT,
    Block,
    check_shape,
    column_name,
    too_long,
)
from robustlr.data._decoding import TextFile

MOST_TITLE_ROWS = 50

_QUOTED_FIELD = re.compile(r'(?<![^\t\r\n])"(?:[^"]++|"")*+"(?![^\t\r\n])')
_SPARE_FIELDS = 4  # pandas cannot say what a row holds past the fields that it was told to expect.


class _Lines(io.TextIOBase):
    """Feeds pandas, and looks ahead so that it can be asked for few rows where they are long."""

    def __init__(self, lines: Iterable[str], served: int) -> None:
        self._lines, self._ahead, self.served = iter(lines), collections.deque[str](), served

    def look_ahead(self, most: int) -> int:
        size = sum(map(len, self._ahead))
        while len(self._ahead) < most and size < LONGEST_CELL and (line := next(self._lines, "")):
            self._ahead.append(line)
            size += len(line)
        return max(len(self._ahead), 1)

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        line = self._ahead.popleft() if self._ahead else next(self._lines, "")
        self.served += bool(line)
        return line


def read_delimited(
    file: TextFile, kind: str, expected: Collection[str], private: bool
) -> tuple[list[str], Iterator[Block], str]:
    """The columns, their cells and the delimiter."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    titles, delimiter = _find_header(file, kind, expected)
    plain_tabs = delimiter == "\t" and kind != "csv"
    stray_quotes = plain_tabs and not _quoted_as_by_spreadsheets(file, titles, private)

    def frames(at_once: int, **options: Any) -> Iterator[np.ndarray]:
        with file.open() as text:
            rest = itertools.islice(text, titles, None)
            lines = _Lines(map(_quotes_as_text, rest) if stray_quotes else rest, titles)
            yield from _frames(file.path, lines, at_once, sep=delimiter, skipinitialspace=not plain_tabs, **options)

    first = next(frames(1, nrows=1), np.empty((1, 0)))
    check_shape(file.path, file.lines - titles - 1, first.shape[1])
    header = checked_header(file.path, titles + 1, first[0].tolist())
    # pandas spends as long on each column of a chunk as on a hundred cells, so a wide table gets larger chunks.
    at_once = max(BLOCK_CELLS // (len(header) + _SPARE_FIELDS), min(file.lines // 64, 256), 32)
    blocks = _blocks(file.path, frames(at_once, names=range(len(header) + _SPARE_FIELDS)), header, titles)
    return [name for name in header if name], blocks, delimiter


def _frames(path: Path, lines: _Lines, at_once: int, **options: Any) -> Iterator[np.ndarray]:
    """`[rows, fields]` of text, with None past a row's end. Only the Python engine tells that from an empty field."""
    titles = lines.served
    verbatim = {"header": None, "dtype": object, "na_filter": False, "skip_blank_lines": False}
    try:
        with pd.read_csv(lines, engine="python", iterator=True, **verbatim, **options) as reader:
            while True:
                yield reader.get_chunk(lines.look_ahead(at_once)).to_numpy()
    except (StopIteration, pd.errors.EmptyDataError):
        return
    except (csv.Error, pd.errors.ParserError) as error:
        if "field limit" in str(error):
            raise too_long(path, lines.served) from None
        if wide := re.search(r"in line (\d+), saw (\d+)", str(error)):
            raise malformed(path, titles + int(wide[1]), f"it has {wide[2]} fields, more than the header") from None
        raise malformed(path, lines.served, str(error)) from None


def _blocks(path: Path, frames: Iterator[np.ndarray], header: list[str], line: int) -> Iterator[Block]:
    named = [place for place, name in enumerate(header) if name]
    step = max(BLOCK_CELLS // max(len(named), 1), 1)
    for frame in frames:
        kept, lines = [], []
        for row, fields in enumerate(frame.tolist()):
            while fields and not isinstance(fields[-1], str):
                fields.pop()
            joined = " ".join(fields)
            line += 1 + (len(re.findall("\r\n?|\n", joined)) if "\n" in joined or "\r" in joined else 0)
            if joined.strip() and is_record(path, line, fields, header):
                kept.append(row)
                lines.append(line)
        for start in range(0, len(kept) if named else 0, step):
            rows = kept[start : start + step]
            text = pa.array(frame.T[np.ix_(named, rows)].ravel(), pa.string())
            yield Block(np.array(lines[start : start + step]), np.full((len(named), len(rows)), TEXT, np.uint8), text)


def checked_header(path: Path, line: int, fields: Sequence[str]) -> list[str]:
    header = list(map(column_name, fields))
    if twice := [name for name, count in collections.Counter(header).items() if name and count > 1]:
        raise malformed(path, line, f"the header names {twice[0]!r:.40} twice")
    return header


def is_record(path: Path, line: int, fields: Sequence[str], header: list[str]) -> bool:
    """False for the header, which joined files repeat. Refuses a row of another length."""
    if len(fields) != len(header) and (any(header[len(fields) :]) or any(map(str.strip, fields[len(header) :]))):
        problem = f"it has {len(fields)} fields, and the header {len(header)}: {', '.join(header):.80}"
        raise malformed(path, line, problem)
    return fields[0].strip().lower() != header[0] or list(map(column_name, fields)) != header


def is_header(fields: Iterable[str], expected: Collection[str], first: bool) -> bool:
    """A title may be just the name of a column."""
    names = {column_name(field.strip().strip('"')) for field in fields} - {""}
    return not names.isdisjoint(expected) and (len(names) > 1 or first)


def _find_header(file: TextFile, kind: str, expected: Collection[str]) -> tuple[int, str]:
    """The number of lines above the header, and its delimiter."""
    fallback = None
    with file.open() as text:
        for count, line in enumerate(text):
            if fallback and count > MOST_TITLE_ROWS:
                break
            if not line.strip(' \t\r\n,;|"'):
                continue
            usual = sorted(",;\t|", key=line.count, reverse=True)
            usual = ["\t", *usual] if kind == "tsv" else usual
            if kind == "txt" and not line.count(usual[0]):
                usual.append(" ")
            for delimiter in usual:
                if is_header(line.split(delimiter, MOST_COLUMNS), expected, fallback is None):
                    return _within_limit(file, count, line, delimiter)
            fallback = fallback or _within_limit(file, count, line, usual[0])
    if kind == "txt" and expected:
        raise ValueError(
            f"{str(file.path)!r} is no table: none of its first lines is a header with the column {min(expected)!r}. "
            "Add one, or name the column with --label or --text."
        )
    return fallback or (file.lines, ",")


def _within_limit(file: TextFile, titles: int, header: str, delimiter: str) -> tuple[int, str]:
    check_shape(file.path, 1, header.count(delimiter) + 1)
    return titles, delimiter


def _quoted_as_by_spreadsheets(file: TextFile, titles: int, private: bool) -> bool:
    """Whether all quotation marks of a TSV file enclose whole fields. In GLUE's files they are text."""
    record: list[str] = []
    quotes = size = 0
    doubtful = None
    with file.open() as text:
        for number, line in enumerate(itertools.islice(text, titles, None), titles + 1):
            if not record and '"' not in line:
                continue
            record.append(line)
            quotes, size = quotes + line.count('"'), size + len(line)
            if quotes % 2 and size <= LONGEST_LINE:
                continue
            if '"' in (outside := _QUOTED_FIELD.sub("", "".join(record))):
                return False
            if len(record) > 1 and all(part.count("\t") >= outside.count("\t") for part in record if part.strip()):
                doubtful = number
            record, quotes, size = [], 0, 0
    if private and doubtful and not record:  # Other rows would decide whether these lines are one row.
        raise ValueError(f"{str(file.path)!r}, line {doubtful}: this may be one row or several. Save the file as CSV.")
    return not record


def _quotes_as_text(line: str) -> str:
    """Quotes the fields of a line that has a stray quotation mark."""
    if '"' not in line or '"' not in _QUOTED_FIELD.sub("", line):
        return line
    return '"' + line.rstrip("\r\n").replace('"', '""').replace("\t", '"\t"') + '"\n'


def malformed(path: Path, line: int, problem: str) -> ValueError:
    return ValueError(
        f"{str(path)!r}, line {line}: {problem}. A header line must name the columns, and a field that holds the "
        "delimiter or a line break must be in quotation marks."
    )

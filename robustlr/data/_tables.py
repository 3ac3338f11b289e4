"""Reads a CSV, TSV or JSON Lines file, gzipped or not, into rows."""

import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

_KINDS = {".csv": "csv", ".tsv": "tsv", ".jsonl": "jsonl", ".ndjson": "jsonl"}
_QUOTED_FIELD = re.compile(r'(?<![^\t\r\n])"(?:[^"]++|"")*+"(?![^\t\r\n])')
_LONGEST_FIELD = 2**31 - 1
_MOST_TITLE_ROWS = 50


class Table(NamedTuple):
    """Rows by column, whose names are in lower case, and the line on which each row ends."""

    path: Path
    columns: list[str]
    rows: list[dict[str, Any]]
    lines: list[int]
    delimiter: str | None


def table_kind(path: Path) -> str | None:
    return _KINDS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def column_name(name: str) -> str:
    return name.strip().lower()


def read_table(
    path: Path,
    expected: Collection[str] = (),
    largest: int | None = None,
    *,
    encoding: str | None = None,
    private: bool = False,
) -> Table:
    """A table of any kind. Use its `path`, `columns` and `lines`, and read its cells with `column`.

    Lines above the first that names an `expected` column are titles. If some rows are `private`, nothing is guessed.
    """
    csv.field_size_limit(_LONGEST_FIELD)
    text, kind, delimiter = _decoded(path, largest, encoding), table_kind(path), None
    if kind == "jsonl":
        numbered = list(_objects(path, text))
    else:
        text = _without_titles(text, expected)
        header = next((line for line in io.StringIO(text, newline=None) if line.strip()), "")
        delimiter = "\t" if kind == "tsv" else max(",;\t|", key=header.count)
        numbered = list(_records(path, _tab_separated(text) if kind == "tsv" else _delimited(path, text, delimiter)))
    if not numbered:
        raise ValueError(f"{str(path)!r} holds no rows.")
    lines, rows = map(list, zip(*numbered, strict=True))
    return Table(path, list(dict.fromkeys(name for row in rows for name in row)), rows, lines, delimiter)


def check_has(table: Table, name: str, remedy: str = "") -> None:
    if name not in table.columns:
        raise ValueError(f"{str(table.path)!r} has no column {name!r}, only {', '.join(table.columns):.200}.{remedy}")


def column(table: Table, name: str, read: Callable[[Any], Any]) -> list[Any]:
    """`read` takes one cell, and refuses it by a `TypeError` that says what it must be."""
    check_has(table, name)
    values = []
    for line, row in zip(table.lines, table.rows, strict=True):
        try:
            values.append(read(row[name]))
        except (KeyError, TypeError) as error:
            problem = "is missing" if isinstance(error, KeyError) else f"must be {error}, got {row[name]!r:.60}"
            raise ValueError(f"{str(table.path)!r}, line {line}: {name} {problem}. Mend or remove the row.") from None
    return values


def cell_text(value: Any) -> str:
    if isinstance(value, list | dict):
        raise TypeError("text")
    return "" if value is None else str(value).encode(errors="replace").decode()  # JSON allows half a character.


def label_name(value: Any) -> str:
    """A label as text, with 1, 1.0 and "1" alike."""
    if isinstance(value, list | dict) or value is None or value != value or not str(value).strip():
        raise TypeError("a word or a number")
    return re.sub(r"^(-?\d+)\.0+$", r"\1", cell_text(value).strip())


def _without_titles(text: str, expected: Collection[str]) -> str:
    """Empty lines take their place, which keeps the others' numbers."""
    start = 0
    for count, line in enumerate(itertools.islice(io.StringIO(text, newline=""), _MOST_TITLE_ROWS + 1)):
        for delimiter in ",;\t|":
            names = {column_name(field.strip().strip('"')) for field in line.split(delimiter)} - {""}
            if not names.isdisjoint(expected) and (len(names) > 1 or not count):
                return "\n" * count + text[start:] if count else text
        start += len(line)
    return text


def _decoded(path: Path, largest: int | None, encoding: str | None) -> str:
    try:
        with path.open("rb") as stored, gzip.open(stored) if path.suffix.lower() == ".gz" else stored as file:
            content = file.read(-1 if largest is None else largest + 1)
        if largest is not None and len(content) > largest:
            raise ValueError(f"{str(path)!r} is over {largest // 2**20} MiB. Save so large a table as .npz shards.")
        text = content.decode(encoding or ("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"Cannot read {str(path)!r}: {error}. Copy it again.") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{str(path)!r}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from None
    return text


def _objects(path: Path, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            try:
                yield number, {column_name(name): value for name, value in json.loads(line).items()}
            except (ValueError, AttributeError):
                raise ValueError(f"{str(path)!r}, line {number}: expected one JSON object on each line.") from None


def _records(path: Path, lines: Iterator[tuple[int, list[str]]]) -> Iterator[tuple[int, dict[str, Any]]]:
    header: list[str] = []
    for line, fields in lines:
        if not any(map(str.strip, fields)):
            continue
        if not header:
            header = [column_name(field) for field in fields]
            if twice := [name for name in header if name and header.count(name) > 1]:
                raise _malformed(path, line, f"the header names {twice[0]!r} twice")
        elif any(header[len(fields) :]) or any(map(str.strip, fields[len(header) :])):
            raise _malformed(
                path, line, f"it has {len(fields)} fields, and the header {len(header)}: {', '.join(header):.80}"
            )
        elif [column_name(field) for field in fields] != header:  # Joined files repeat their header.
            yield line, {name: field for name, field in zip(header, fields, strict=False) if name}


def _tab_separated(text: str) -> Iterator[tuple[int, list[str]]]:
    """One row on each line. Quotation marks are text, as in GLUE's files, unless they are a spreadsheet's."""
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        quoted = '"' in line and '"' not in _QUOTED_FIELD.sub("", line)
        yield number, next(csv.reader([line], delimiter="\t")) if quoted else line.removesuffix("\n").split("\t")


def _delimited(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        yield from ((reader.line_num, fields) for fields in reader)
    except csv.Error as error:
        raise _malformed(path, reader.line_num, str(error)) from None


def _malformed(path: Path, line: int, problem: str) -> ValueError:
    return ValueError(
        f"{str(path)!r}, line {line}: {problem}. A header line must name the columns, a CSV field that holds the "
        "delimiter must be in quotation marks, and a TSV row must be one line."
    )

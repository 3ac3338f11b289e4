"""Reads a CSV, TSV or JSON Lines file, gzipped or not, into rows."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

_KINDS = {".csv": "csv", ".tsv": "tsv", ".jsonl": "jsonl", ".ndjson": "jsonl"}
_QUOTED_FIELD = re.compile(r'(?<![^\t\r\n])"(?:[^"]++|"")*+"(?![^\t\r\n])')
_LONGEST_FIELD = 2**31 - 1


class Table(NamedTuple):
    """Rows by column, whose names are in lower case, and the line on which each row ends."""

    path: Path
    columns: list[str]
    rows: list[dict[str, Any]]
    lines: list[int]


def table_kind(path: Path) -> str | None:
    return _KINDS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def column_name(name: str) -> str:
    return name.strip().lower()


def read_table(path: Path) -> Table:
    csv.field_size_limit(_LONGEST_FIELD)
    text, kind = _decoded(path), table_kind(path)
    numbered = list(_objects(path, text) if kind == "jsonl" else _records(path, text, kind == "tsv"))
    if not numbered:
        raise ValueError(f"{str(path)!r} holds no rows.")
    lines, rows = map(list, zip(*numbered, strict=True))
    return Table(path, list(dict.fromkeys(name for row in rows for name in row)), rows, lines)


def _decoded(path: Path) -> str:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
        text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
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


def _records(path: Path, text: str, tabs: bool) -> Iterator[tuple[int, dict[str, Any]]]:
    header: list[str] = []
    for line, fields in _tab_separated(text) if tabs else _delimited(path, text):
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


def _delimited(path: Path, text: str) -> Iterator[tuple[int, list[str]]]:
    first = next((line for line in io.StringIO(text, newline=None) if line.strip()), "")
    delimiter = max(",;\t|", key=first.count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        yield from ((reader.line_num, fields) for fields in reader)
    except csv.Error as error:
        raise _malformed(path, reader.line_num, str(error)) from None


def _malformed(path: Path, line: int, problem: str) -> ValueError:
    return ValueError(
        f"{str(path)!r}, line {line}: {problem}. The first line must name the columns, a CSV field that holds the "
        "delimiter must be in quotation marks, and a TSV row must be one line."
    )

"""Reads .txt files that are no tables: as running text, or as one text a line."""

import re
from collections.abc import Collection
from pathlib import Path

from robustlr.data._assemble import meanings
from robustlr.data._cells import column_name
from robustlr.data._decoding import Decoding, text_file
from robustlr.data._pool import table_files
from robustlr.data._table_files import check_parts_are_told
from robustlr.data._tables import table_kind


def plain_files(source: str, header: Collection[str], encoding: str | None) -> list[tuple[Path, str]]:
    """A source's files, each with its split, if they are plain text. Otherwise none. See `is_plain` for `header`."""
    files = table_files(source)
    if not all(is_plain(file, header, encoding) for file, _ in files):
        return []
    check_parts_are_told(files)
    parts = meanings([min(named, default=None) for _, named in files])
    return [(file, part) for (file, _), part in zip(files, parts, strict=True)]


def is_plain(path: Path, header: Collection[str], encoding: str | None) -> bool:
    """A .txt file is, unless its first line is a table's header with one of these columns."""
    if table_kind(path) != "txt":
        return False
    with text_file(path, Decoding(encoding)).open() as text:
        first = next(filter(str.strip, text), "")
    names = [column_name(cell.strip().strip('"')) for cell in re.split(r"[\t,;|]", first)]
    return len(names) < 2 or set(names).isdisjoint(header)


def running_text(path: Path, encoding: str | None) -> str:
    """The whole file. Its lines end alike, whichever system saved it."""
    with text_file(path, Decoding(encoding)).open() as file:
        text = re.sub(r"\r\n?", "\n", file.read())
    if not text.strip():
        raise ValueError(f"{str(path)!r} holds no text.")
    return text


def text_lines(path: Path, encoding: str | None) -> dict[int, str]:
    """The lines that are not blank, by their numbers."""
    return {number: line for number, line in enumerate(running_text(path, encoding).split("\n"), 1) if line.strip()}

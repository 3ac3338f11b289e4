"""Reads the sheet of an .xlsx workbook that holds the table, a row at a time."""

import contextlib
import itertools
import warnings
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

from robustlr.data._cells import LONGEST_CELL, LONGEST_LINE, Block, blocks_of, check_bytes, check_shape, too_long
from robustlr.data._delimited import MOST_TITLE_ROWS, checked_header, is_header, is_record
from robustlr.data._source import some

_LARGEST_SHARED = 2**26  # Bytes of the texts and styles that all sheets share, which are held in memory.
_MOST_ROWS = 2**20  # Excel's own limit.

Rows = Iterator[tuple[int, list[Any]]]


def read_workbook(path: Path, file: IO[bytes], expected: Collection[str]) -> tuple[list[str], Iterator[Block]]:
    import openpyxl  # Slow to import.

    with _reading(path):
        archive = zipfile.ZipFile(file)
    _check_size(path, archive)
    with _reading(path):
        book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
    sheets = {sheet.title: _rows(path, sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"}
    tops = {title: list(itertools.islice(rows, MOST_TITLE_ROWS + 1)) for title, rows in sheets.items()}
    headers = {
        title: next((n for n, (_, row) in enumerate(top) if is_header(_texts(row), expected, not n)), None)
        for title, top in tops.items()
    }
    if len(found := [title for title, place in headers.items() if place is not None]) > 1:
        raise ValueError(f"{str(path)!r} has a table in each of the sheets {some(found)}. Save each as its own file.")
    if (title := next(iter(found or [title for title, top in tops.items() if top]), None)) is None:
        return [], iter(())
    (line, names), *rest = tops[title][headers[title] or 0 :]
    header = checked_header(path, line, _texts(names))
    records = _records(path, itertools.chain(rest, sheets[title]), header)
    return [name for name in header if name], blocks_of(path, records)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    """openpyxl raises whatever its parsers do. It also warns of what it could not write back, and we never write."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(will be removed|no default style|no stylesheet)", module="openpyxl")
            yield
    except Exception as error:
        raise ValueError(
            f"Cannot read the workbook {str(path)!r}: {error!s:.100}. Save it again as .xlsx, with no password."
        ) from None


def _check_size(path: Path, archive: zipfile.ZipFile) -> None:
    """zipfile never gives more of a member than its stated size."""
    check_bytes(path, sum(member.file_size for member in archive.infolist()))
    for member in archive.infolist():
        if member.file_size <= LONGEST_CELL or "/media/" in member.filename:
            continue
        is_sheet = "/worksheets/" in member.filename
        if not is_sheet and member.file_size > _LARGEST_SHARED:
            raise ValueError(
                f"{str(path)!r} has over {_LARGEST_SHARED // 2**20} MiB of text, the limit. Save it as CSV."
            )
        if is_sheet or "sharedStrings" in member.filename:  # A row, or a text, is held whole.
            with _reading(path), archive.open(member) as content:
                pieces = iter(lambda content=content: content.read(LONGEST_CELL), b"")  # type: ignore[misc]
                end = b"row>" if is_sheet else b"si>"
                endless = any(len(piece) == LONGEST_CELL and end not in piece for piece in pieces)
            if endless:
                raise ValueError(f"{str(path)!r} has a row of over {LONGEST_CELL // 2**20} MiB, the limit. Cut it.")


def _rows(path: Path, sheet: Any) -> Rows:
    """Those that are not empty."""
    sheet.reset_dimensions()  # Some programs state too few rows.
    numbered, width = enumerate(sheet.iter_rows(values_only=True), 1), 0
    while True:
        with _reading(path):
            rows = list(itertools.islice(numbered, 16))
        if not rows:
            return
        for line, row in rows:
            if line > _MOST_ROWS:
                raise ValueError(f"{str(path)!r} has over {_MOST_ROWS:,} rows, the limit of a sheet. Save it as CSV.")
            check_shape(path, line, width := max(width, len(row)))
            values = [value for value in row if value is not None] if row.count(None) < len(row) else []
            if sum(len(value) for value in values if isinstance(value, str)) > LONGEST_LINE:
                raise too_long(path, line)
            if any(str(value).strip() for value in values):
                yield line, list(row)


def _records(path: Path, rows: Rows, header: list[str]) -> Rows:
    """Cells under no name are remarks beside the table."""
    for line, row in rows:
        row = row[: len(header)] + [None] * (len(header) - len(row))
        cells = [value for name, value in zip(header, row, strict=True) if name]
        if cells.count(None) < len(cells) and is_record(path, line, _texts(row), header):
            yield line, cells


def _texts(row: list[Any]) -> list[str]:
    return ["" if value is None else str(value) for value in row]

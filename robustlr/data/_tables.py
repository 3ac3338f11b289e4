"""Reads a table of any kind: CSV, TSV, .xlsx, Parquet, JSON or JSON Lines."""

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pyarrow.compute as pc

from robustlr.data._cells import (
    ABSENT,
    LONGEST_CELL,
    NESTED,
    NULL,
    Block,
    Spool,
    check_bytes,
    lean_memory,
    too_long,
    whole_characters,
)
from robustlr.data._cells import column_name as column_name
from robustlr.data._decoding import Decoding, text_file
from robustlr.data._delimited import read_delimited
from robustlr.data._json_rows import read_json
from robustlr.data._parquet import read_parquet
from robustlr.data._workbooks import read_workbook

_TEXT_KINDS = {".csv": "csv", ".tsv": "tsv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".txt": "txt"}
_BINARY_KINDS = {".xlsx": "xlsx", ".xlsm": "xlsx", ".parquet": "parquet", ".pq": "parquet"}
_KEYED = ("json", "jsonl")

Watch = Callable[[Path, list[str], Block], None]


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """A table whose cells stay on disk until they are asked for.

    Attributes:
        columns: Their names, in lower case.
        encoding: That of a text file.
        keyed: Whether each row names its own columns, as in JSON.
    """

    path: Path
    columns: list[str]
    delimiter: str | None
    encoding: str | None
    keyed: bool
    _rows: int
    _spool: Spool

    def __len__(self) -> int:
        return self._rows

    @functools.cached_property
    def lines(self) -> np.ndarray:
        """The line on which each row ends; in a file with no lines, its number."""
        return np.concatenate([block.lines for block in self._spool])

    def blocks(self, names: Sequence[str]) -> Iterator[tuple[slice, Block]]:
        """Those columns, for one run of rows after another."""
        places, start = {name: place for place, name in enumerate(self.columns)}, 0
        for name in names:
            if name not in places:
                check_has(self, name)
        chosen = [places[name] for name in names]
        for block in self._spool if names else ():
            yield slice(start, start := start + len(block.lines)), block.select(chosen)

    def columns_in(self, rows: np.ndarray) -> set[str]:
        """Those that the rows of a mask have."""
        seen = np.zeros(len(self.columns), bool)
        for span, block in self.blocks(self.columns) if rows.any() else ():
            seen |= (block.kinds[:, rows[span]] != ABSENT).any(1)
        return {name for name, had in zip(self.columns, seen, strict=True) if had}

    def refuse(self, name: str, row: Any, problem: str, remedy: str) -> NoReturn:
        span, block = next((span, block) for span, block in self.blocks([name]) if row < span.stop)
        line, cell = block.lines[row - span.start], block.text[int(row - span.start)].as_py()
        raise ValueError(f"{str(self.path)!r}, line {line}: {name:.60} {problem}, got {cell!r:.60}. {remedy}.")


def table_kind(path: Path) -> str | None:
    name = path.name.lower()
    return _BINARY_KINDS.get(Path(name).suffix) or _TEXT_KINDS.get(Path(name.removesuffix(".gz")).suffix)


@lean_memory()
def read_table(
    path: Path,
    expected: Collection[str] = (),
    *,
    encoding: str | None = None,
    likely_encoding: str | None = None,
    private: bool = False,
    watch: Watch | None = None,
) -> Table:
    """Parses a file once.

    Args:
        path: A file that has a `table_kind`.
        expected: Lines above the first that names one of these columns are titles.
        encoding: That of a text file with no byte order mark. By default UTF-8, or else it is detected.
        likely_encoding: Tried before detection.
        private: Whether some rows are private, so that none may decide how the others are read.
        watch: Sees the columns and each block as it is parsed, and may refuse the table early.
    """
    with _opened(path, expected, Decoding(encoding, likely_encoding, private)) as (columns, blocks, delimiter, codec):
        rows, spool = _spooled(path, columns, blocks, watch)
    if not rows:
        raise ValueError(f"{str(path)!r} holds no rows.")
    return Table(path, columns, delimiter, codec, table_kind(path) in _KEYED, rows, spool)


@lean_memory()
def first_columns(path: Path, expected: Collection[str], encoding: str | None) -> set[str]:
    """Those of a file's header or first rows. None if it is no table."""
    with contextlib.suppress(ValueError), _opened(path, expected, Decoding(encoding)) as (columns, blocks, _, _):
        if table_kind(path) in _KEYED:
            next(blocks, None)
        return set(columns)
    return set()


@contextlib.contextmanager
def _opened(
    path: Path, expected: Collection[str], decoding: Decoding
) -> Iterator[tuple[list[str], Iterator[Block], str | None, str | None]]:
    """The columns, their cells, the delimiter and the encoding."""
    kind, expected, delimiter, text = table_kind(path), frozenset(expected), None, None
    with contextlib.ExitStack() as stack:
        if kind in _BINARY_KINDS.values():
            try:
                file = stack.enter_context(path.open("rb"))
            except OSError as error:
                raise ValueError(f"Cannot read {str(path)!r}: {error}. Copy it again.") from None
            check_bytes(path, file.seek(0, 2))
            columns, blocks = read_workbook(path, file, expected) if kind == "xlsx" else read_parquet(path, file)
        else:
            text = text_file(path, decoding)
            if kind in _KEYED:
                columns, blocks = read_json(text, kind, expected)
            else:
                columns, blocks, delimiter = read_delimited(text, kind or "csv", expected, decoding.private)
        yield columns, blocks, delimiter, text.encoding if text else None


def _spooled(path: Path, columns: list[str], blocks: Iterator[Block], watch: Watch | None) -> tuple[int, Spool]:
    spool, rows, size = Spool(), 0, 0
    for block in blocks:
        if block.text.nbytes > LONGEST_CELL:
            lengths = pc.utf8_length(block.text).to_numpy().reshape(block.kinds.shape).max(0)
            if lengths.max() > LONGEST_CELL:
                raise too_long(path, block.lines[lengths.argmax()])
        rows, size = rows + len(block.lines), size + pc.sum(pc.utf8_length(block.text)).as_py()
        check_bytes(path, size // 2)  # A workbook repeats one text at no cost. Numbers are longer as text.
        if watch:
            watch(path, columns, block)
        spool.add(block)
    return rows, spool


def check_has(table: Table, name: str, remedy: str = "") -> None:
    if name not in table.columns:
        raise ValueError(f"{str(table.path)!r} has no column {name!r}, only {', '.join(table.columns):.200}.{remedy}")


def column(table: Table, name: str, read: Callable[[Any], Any]) -> list[Any]:
    """`read` takes one cell: text, None, a list or a dict. It refuses it by a `TypeError` that says what it must be."""
    return list(cells(table, name, read))


def cells(table: Table, name: str, read: Callable[[Any], Any]) -> Iterator[Any]:
    """`column`, one cell at a time."""
    for _, block in table.blocks([name]):
        for line, kind, text in zip(block.lines.tolist(), block.kinds[0].tolist(), block.text.to_pylist(), strict=True):
            if kind == ABSENT:
                raise ValueError(f"{str(table.path)!r}, line {line}: {name} is missing. Mend or remove the row.")
            value = None if kind == NULL else json.loads(text) if kind == NESTED else text
            try:
                yield read(value)
            except TypeError as error:
                raise ValueError(
                    f"{str(table.path)!r}, line {line}: {name} must be {error}, got {value!r:.60}. Mend or remove the "
                    "row."
                ) from None


def cell_text(value: Any) -> str:
    if isinstance(value, list | dict):
        raise TypeError("text")
    return "" if value is None else whole_characters(value)


def label_name(value: Any) -> str:
    """A label as text, with 1, 1.0 and "1" alike."""
    if not isinstance(value, str) or not (label := value.strip()):
        raise TypeError("a word or a number")
    return re.sub(r"^(-?\d+)\.0+$", r"\1", label) if label.endswith("0") and "." in label else label

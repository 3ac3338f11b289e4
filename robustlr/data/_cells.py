"""The form in which the cells of every kind of table are held, a block of rows at a time, and the limits on them."""

import contextlib
import datetime
import json
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

LARGEST_TABLE = 2**29  # Bytes, unzipped.
LONGEST_LINE = 2**24  # Characters.
LONGEST_CELL = 2**22
MOST_ROWS = 2**25
MOST_COLUMNS = 2**16
MOST_CELLS = 2**28
DEEPEST_NESTING = 32

BLOCK_CELLS = 2**14

# What a cell's text stands for. A NUMBER has a decimal point, a NESTED cell is JSON, and an ABSENT one has no key.
TEXT, NUMBER, NESTED, NULL, ABSENT = range(5)
NO_KEY = object()


class Block(NamedTuple):
    """Some neighbouring rows.

    Attributes:
        lines: `[rows]`, the line on which each ends.
        kinds: `[columns, rows]`.
        text: `[columns * rows]`, one column after another.
    """

    lines: np.ndarray
    kinds: np.ndarray
    text: pa.Array

    def select(self, columns: Sequence[int] | np.ndarray) -> "Block":
        """Columns past the block's own, which later rows of a JSON file brought, are absent."""
        (width, rows), places = self.kinds.shape, np.asarray(columns, np.int64)
        kinds, text = self.kinds, self.text
        if (places >= width).any():
            kinds = np.concatenate([kinds, np.full((1, rows), ABSENT, np.uint8)])
            text, places = pa.concat_arrays([text, pa.repeat("", rows)]), np.minimum(places, width)
        return Block(self.lines, kinds[places], text.take((places[:, None] * rows + np.arange(rows)).ravel()))

    def rows(self, start: int, stop: int | None) -> "Block":
        if len(lines := self.lines[start:stop]) == len(self.lines):
            return self
        places = np.arange(len(self.kinds))[:, None] * len(self.lines) + np.arange(start, start + len(lines))
        return Block(lines, self.kinds[:, start:stop], self.text.take(places.ravel()))

    def distinct(self) -> tuple[pa.Array, np.ndarray]:
        """The different texts, and `[columns, rows]` indices into them."""
        encoded = self.text.dictionary_encode()
        return encoded.dictionary, encoded.indices.to_numpy().reshape(self.kinds.shape)


class Spool:
    """Blocks that wait in a temporary file with no name, so that a table is parsed once and never held whole."""

    _SCHEMA = pa.schema({"kinds": pa.uint8(), "text": pa.string()})

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(2**18)  # noqa: SIM115
        self._places: list[tuple[int, int, int, int]] = []
        weakref.finalize(self, self._file.close)

    def add(self, block: Block) -> None:
        batch = pa.record_batch([block.kinds.ravel(), block.text], schema=self._SCHEMA).serialize()
        packed = pa.compress(batch, "lz4", asbytes=True)
        self._places.append((self._file.seek(0, 2), len(block.lines), len(packed), batch.size))
        try:
            self._file.write(block.lines.astype(np.int32).tobytes() + packed)
        except OSError as error:
            raise ValueError(f"Reading a table needs room for a temporary file: {error}. Set TMPDIR.") from None

    def block(self, number: int) -> Block:
        start, rows, packed, size = self._places[number]
        self._file.seek(start)
        lines = np.frombuffer(self._file.read(4 * rows), np.int32)
        batch = pa.ipc.read_record_batch(pa.decompress(self._file.read(packed), size, "lz4"), self._SCHEMA)
        return Block(lines, batch["kinds"].to_numpy().reshape(-1, rows), batch["text"])

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[Block]:
        return map(self.block, range(len(self)))


@contextlib.contextmanager
def lean_memory() -> Iterator[None]:
    """Arrow's own allocator keeps tens of megabytes for blocks of a few. Each buffer remembers where it came from."""
    usual = pa.default_memory_pool()
    pa.set_memory_pool(pa.system_memory_pool())
    try:
        yield
    finally:
        pa.system_memory_pool().release_unused()
        usual.release_unused()
        pa.set_memory_pool(usual)


def column_name(name: str) -> str:
    return whole_characters(name).strip().lower()


def whole_characters(text: str) -> str:
    """JSON allows half a character."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def blocks_of(path: Path, rows: Iterable[tuple[int, list[Any]]]) -> Iterator[Block]:
    """Gathers numbered rows of Python values. A row may be longer than those before it."""
    lines: list[int] = []
    held: list[list[Any]] = []
    size = 0
    for line, row in rows:
        cells = [cell_of(path, line, value) for value in row]
        lines.append(line)
        held.append(cells)
        size += sum(len(text) for _, text in cells)
        if len(held) * len(row) >= BLOCK_CELLS or size >= LONGEST_CELL:
            yield _block(lines, held)
            lines, held, size = [], [], 0
    if held:
        yield _block(lines, held)


def _block(lines: list[int], rows: list[list[tuple[int, str]]]) -> Block:
    width = max(len(rows[-1]), 1)
    columns = zip(*(row + [(ABSENT, "")] * (width - len(row)) for row in rows), strict=True)
    kinds, text = zip(*(cell for column in columns for cell in column), strict=True)
    return Block(np.array(lines), np.array(kinds, np.uint8).reshape(width, -1), pa.array(text, pa.string()))


def cell_of(path: Path, line: int, value: Any) -> tuple[int, str]:
    if type(value) in (int, float):
        return NUMBER, str(value)
    if value is None or value is NO_KEY:
        return NULL if value is None else ABSENT, ""
    if isinstance(value, list | dict):
        _check_nesting(path, line, value)
        return NESTED, json.dumps(value, default=str)
    if isinstance(value, datetime.datetime) and value.tzinfo is None and value.time() == datetime.time():
        value = value.date()
    return TEXT, whole_characters(str(value))


def _check_nesting(path: Path, line: int, value: Any) -> None:
    level = [value]
    for _ in range(DEEPEST_NESTING):
        children = (child for each in level for child in (each.values() if isinstance(each, dict) else each))
        if not (level := [child for child in children if isinstance(child, list | dict)]):
            return
    raise too_deep(path, line)


def too_deep(path: Path, line: int) -> ValueError:
    return ValueError(
        f"{str(path)!r}, line {line}: a cell is nested over {DEEPEST_NESTING} deep, the limit. Flatten it."
    )


def too_long(path: Path, line: int) -> ValueError:
    return ValueError(
        f"{str(path)!r}, line {line}: the limits are {LONGEST_CELL:,} characters in a cell and {LONGEST_LINE:,} in a "
        "row. Cut it, or look for a quotation mark that is not closed."
    )


def check_bytes(path: Path, size: int) -> None:
    if size > LARGEST_TABLE:
        raise ValueError(
            f"{str(path)!r} is over {LARGEST_TABLE // 2**20} MiB unzipped, the limit. Cut it into several files, or "
            "save it as .npz shards."
        )


def check_shape(path: Path, rows: int, columns: int) -> None:
    counts = {"columns": (columns, MOST_COLUMNS), "rows": (rows, MOST_ROWS), "cells": (rows * columns, MOST_CELLS)}
    for what, (count, most) in counts.items():
        if count > most:
            raise ValueError(
                f"{str(path)!r} has over {most:,} {what}, the limit. Save so large a table as .npz shards."
            )

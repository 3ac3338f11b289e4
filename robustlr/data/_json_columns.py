"""Reads what pandas' `to_json` writes by default, `{column: {row: cell}}`, a piece at a time."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa

from robustlr.data._cells import LONGEST_CELL, MOST_COLUMNS, Block, cell_of, check_shape, column_name
from robustlr.data._decoding import TextFile
from robustlr.data._strips import Strips

_STRING = r'\s*+"(?:[^"\\]++|\\.)*+"\s*+'
_ENTRY = rf'{_STRING}:(?:{_STRING}|[^"{{}}\[\],]++)'
_START = re.compile(rf"\s*+{{{_STRING}:\s*+{{{_ENTRY}")
_RUN = re.compile(rf"((?:{_ENTRY},){{0,2047}}{_ENTRY})([,}}])")
_OPENING = re.compile(r"\s*+{")
_NAME = re.compile(rf"({_STRING}):\s*+{{")
_SIGN = re.compile(r"\s*+([,}])")
_PIECE = 2**18


class _Scanner:
    def __init__(self, text: IO[str]) -> None:
        self._text, self._held, self._place = text, "", 0

    def take(self, pattern: re.Pattern[str]) -> re.Match[str]:
        while not (found := pattern.match(self._held, self._place)):
            rest = self._held[self._place :]
            if len(rest) > LONGEST_CELL or not (more := self._text.read(max(len(rest), _PIECE))):
                raise _OtherLayout
            self._held, self._place = rest + more, 0
        self._place = found.end()
        return found

    def is_done(self) -> bool:
        return not (self._held[self._place :] + self._text.read(_PIECE)).strip()


class _OtherLayout(Exception):
    """The file is no object of flat columns that all have the same rows."""


def read_columns(file: TextFile, expected: Collection[str]) -> tuple[list[str], Iterator[Block]] | None:
    """None if the file has another layout."""
    with file.open() as text:
        if not _START.match(head := text.read(_PIECE)):
            return None
        braces = head.count("{") + sum(piece.count("{") for piece in iter(lambda: text.read(_PIECE), ""))
    names: list[str] = []
    strips, orders = Strips(file.path, min(braces, MOST_COLUMNS)), set()
    try:
        with file.open() as text:
            scanner = _Scanner(text)
            scanner.take(_OPENING)
            while not names or scanner.take(_SIGN)[1] == ",":
                names.append(column_name(json.loads(scanner.take(_NAME)[1])))
                order, expected = hashlib.sha256(), () if names[-1] in expected else expected
                strips.add(_column(file, _runs(scanner, order, expected), len(names)))
                orders.add(order.digest())
                if len(orders) > 1:
                    return None
            return (names, iter(strips)) if scanner.is_done() and len(set(names)) == len(names) else None
    except (_OtherLayout, json.JSONDecodeError):
        return None


def _runs(scanner: _Scanner, order: Any, expected: Collection[str]) -> Iterator[list[Any]]:
    """The cells of one column. Its rows' keys go into the hash `order`. An `expected` key shows it to be a row."""
    sign = ","
    while sign == ",":
        entries, sign = scanner.take(_RUN).groups()
        try:
            cells = json.loads(f"{{{entries}}}")
        except ValueError:
            raise _OtherLayout from None
        if any(key.strip().lower() in expected for key in cells):
            raise _OtherLayout
        order.update(("\0".join(cells) + "\0").encode(errors="replace"))
        yield list(cells.values())


def _column(file: TextFile, runs: Iterator[list[Any]], width: int) -> Iterator[Block]:
    done = 0
    for cells in runs:
        check_shape(file.path, done + len(cells), width)
        lines = done + 1 + np.arange(len(cells))
        kinds, texts = zip(*(cell_of(file.path, done, cell) for cell in cells), strict=True)
        yield Block(lines, np.array([kinds], np.uint8), pa.array(texts, pa.string()))
        done += len(cells)

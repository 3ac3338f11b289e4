"""Reads JSON Lines, a JSON list of objects, and the other layouts that pandas writes."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

from robustlr.data._cells import (
    LONGEST_LINE,
    NO_KEY,
    Block,
    blocks_of,
    check_shape,
    column_name,
    too_deep,
    too_long,
)
from robustlr.data._decoding import TextFile
from robustlr.data._json_columns import read_columns

_GAP = re.compile(r"\s*,?\s*")
_PIECE = 2**18
_MOST_BRACKETS = 2**20  # In what is parsed at once. An empty list takes twenty times its text's size.


def read_json(file: TextFile, kind: str, expected: Collection[str]) -> tuple[list[str], Iterator[Block]]:
    """The list of columns grows as the blocks are read."""
    if kind == "json" and (found := read_columns(file, expected)):
        return found
    columns: list[str] = []

    def rows() -> Iterator[tuple[int, list[Any]]]:
        known: set[str] = set()
        for count, (line, record) in enumerate(_records(file, kind, expected), 1):
            if not isinstance(record, dict):
                raise ValueError(f"{str(file.path)!r}, line {line}: expected one JSON object for each row.")
            cells = {column_name(str(key)): value for key, value in record.items()}
            if len(cells) < len(record):
                raise ValueError(f"{str(file.path)!r}, line {line}: two keys differ only in case. Rename one.")
            columns.extend(name for name in cells if name not in known)
            known.update(cells)
            check_shape(file.path, count, len(columns))
            yield line, [cells.get(name, NO_KEY) for name in columns]

    return columns, blocks_of(file.path, rows())


def _records(file: TextFile, kind: str, expected: Collection[str]) -> Iterator[tuple[int, Any]]:
    """Rows that are not on lines of their own are numbered from 1."""
    with file.open() as text:
        head = text.read(_PIECE).lstrip()
        if head.startswith("{") and "\n" not in head:
            head += text.readline(LONGEST_LINE) + text.read(_PIECE)
    is_list, one_on_a_line = head.startswith("["), kind == "jsonl" or re.match(r"{[^\r\n]*}[ \t]*[\r\n]\s*{", head)
    del head
    with file.open() as text:
        if is_list:
            yield from _items(file.path, text)
        elif one_on_a_line:
            for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE + 1), ""), 1):
                if len(line) > LONGEST_LINE:
                    raise too_long(file.path, number)
                if line.strip():
                    yield number, _parsed(file.path, number, line)
        elif len(whole := text.read(LONGEST_LINE + 1)) > LONGEST_LINE:
            raise ValueError(
                f"{str(file.path)!r} is one JSON object of over {LONGEST_LINE:,} characters, the limit. Save it as a "
                "list of rows, or as JSON Lines."
            )
        elif whole.strip():
            yield from enumerate(_rows_within(file.path, _parsed(file.path, 1, whole), expected), 1)


def _parsed(path: Path, line: int, text: str) -> Any:
    _check_brackets(path, line, text)
    try:
        return json.loads(text.rstrip())
    except RecursionError:
        raise too_deep(path, line) from None
    except ValueError as error:
        raise _not_json(path, line + getattr(error, "lineno", 1) - 1, error) from None


def _check_brackets(path: Path, line: int, text: str) -> None:
    if len(text) > _MOST_BRACKETS and text.count("[") + text.count("{") > _MOST_BRACKETS:
        raise ValueError(
            f"{str(path)!r}, line {line}: one value has over {_MOST_BRACKETS:,} lists and objects, the limit. Save "
            "flat rows as JSON Lines."
        )


def _not_json(path: Path, line: int, error: Exception | str) -> ValueError:
    problem = getattr(error, "msg", error)
    return ValueError(f"{str(path)!r}, line {line}: expected one JSON object for each row. {problem!s:.80}. Mend it.")


def _items(path: Path, text: IO[str]) -> Iterator[tuple[int, Any]]:
    """The items of a list, one at a time, as all together would take ten times the file's size."""
    decoder, held, place, number = json.JSONDecoder(), text.read(_PIECE).lstrip()[1:], 0, 1
    while True:
        place = _GAP.match(held, place).end()  # type: ignore[union-attr]
        if held.startswith("]", place):
            if (held[place + 1 :] + text.read(_PIECE)).strip():
                raise _not_json(path, number, "More follows the list")
            return
        try:
            item, place = decoder.raw_decode(held, place)
        except RecursionError:
            raise too_deep(path, number) from None
        except ValueError as error:
            cut_short = getattr(error, "pos", 0) > len(held) - 16 or "Unterminated" in str(error)
            held, place = held[place:], 0
            if not cut_short or not (more := text.read(max(len(held) // 2, _PIECE))):
                raise _not_json(path, number, error) from None
            if len(held) > LONGEST_LINE:
                raise too_long(path, number) from None
            _check_brackets(path, number, held := held + more)
        else:
            yield number, item
            number += 1


def _rows_within(path: Path, whole: Any, expected: Collection[str]) -> Iterator[Any]:
    """The rows of an object that wraps a list of them, or that is keyed by column or by row."""
    if not isinstance(whole, dict):
        return iter([whole])
    values, by_column = list(whole.values()), not set(map(column_name, whole)).isdisjoint(expected)
    lists = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]
    if isinstance(names := whole.get("columns"), list) and isinstance(rows := whole.get("data"), list) and not lists:
        if not all(isinstance(row, list) and len(row) == len(names) for row in rows):
            raise _not_json(path, 1, "The rows of data are not as long as columns")
        return (dict(zip(map(str, names), row, strict=True)) for row in rows)
    if len(lists) == 1 and not by_column:
        return iter(lists[0])
    if all(isinstance(value, list) for value in values) and len(set(map(len, values))) == 1:
        return (dict(zip(whole, row, strict=True)) for row in zip(*values, strict=True))
    if not all(isinstance(value, dict) for value in values):
        return iter([whole])
    if not by_column and any(not set(map(column_name, value)).isdisjoint(expected) for value in values):
        return iter(values)
    keys = dict.fromkeys(key for column in values for key in column)
    return ({name: column.get(key) for name, column in whole.items()} for key in keys)

"""Turns the cells of a table into a model's inputs: numbers as they are, and words one-hot."""

import collections
import contextlib
import datetime
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from robustlr.data._cells import Block
from robustlr.data._identifiers import is_named_like_id
from robustlr.data._numbers import readings
from robustlr.data._source import some
from robustlr.data._tables import Table
from robustlr.options import MARKS

LARGEST_ARRAY = 2**31  # Bytes, of all rows' inputs.
MOST_CATEGORIES = 256

_MOMENT = re.compile(r"\d{4}-\d\d-\d\d[t ]\d\d:\d\d(:\d\d(\.\d{1,6}0*)?)?(z|[-+]\d\d:?\d\d)?")

Feature = dict[
    str, Any
]  # A column's `name`; and its `categories`, or its `decimal` mark and the `fill` of empty cells.


def is_words(feature: Feature) -> bool:
    return "categories" in feature


def category(cell: str) -> str:
    """A date or a moment has one spelling, in whichever format its table was saved."""
    if _MOMENT.fullmatch(word := _folded(cell)):
        with contextlib.suppress(ValueError, OverflowError):
            moment = datetime.datetime.fromisoformat(word.upper())
            return str(moment.astimezone(datetime.UTC) if moment.tzinfo else moment).removesuffix(" 00:00:00")
    return word


def _folded(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", cell).casefold().split())


def _places(categories: Sequence[str]) -> dict[str, int]:
    """A stored run may spell a date in any way, or in two."""
    return {category(word): n for n, word in enumerate(categories)} | {word: n for n, word in enumerate(categories)}


def _place(places: dict[str, int], cell: str) -> int:
    return places[word] if (word := _folded(cell)) in places else places.get(category(cell), -1)


def starts(features: Sequence[Feature]) -> np.ndarray:
    """The first input of each feature, and last the number of inputs."""
    return np.cumsum([0, *(len(feature["categories"]) if is_words(feature) else 1 for feature in features)])


def check_size(tables: Sequence[Table], features: Sequence[Feature]) -> None:
    widths = dict(zip((feature["name"] for feature in features), np.diff(starts(features)).tolist(), strict=True))
    _check_size(tables[0].path, sum(map(len, tables)), widths)


def _check_size(path: Path, rows: int, widths: dict[str, int]) -> None:
    if 4 * rows * (inputs := sum(widths.values())) > LARGEST_ARRAY:
        widest = max(widths, key=widths.__getitem__)
        remedy = f"leave out columns of many words, such as {widest:.60}" if widths[widest] > 1 else "fewer columns"
        raise ValueError(
            f"{str(path)!r} makes at least {rows:,} rows of {inputs:,} inputs, which is over the limit of "
            f"{LARGEST_ARRAY / 2**30:g} GiB. Use fewer rows, or {remedy}."
        )


class SizeWatch:
    """Refuses tables as soon as they have too many rows for the words of their first ones."""

    def __init__(self, unused: Collection[str]) -> None:
        self._unused, self._rows = unused, 0
        self._widths: dict[str, int] | None = None

    def __call__(self, path: Path, columns: list[str], block: Block) -> None:
        if self._widths is None:
            values, missing = readings(block)
            are_words = 2 * (np.isnan(values).all(0) & ~missing).sum(1) > len(block.lines)
            words = {(columns[n], category(text)) for n, text in words_in(block)[0] if are_words[n]}
            counts = collections.Counter(name for name, _ in words if name not in self._unused)
            self._widths = {
                name: n for name, n in counts.items() if n <= MOST_CATEGORIES and not is_named_like_id(name)
            }
        self._rows += len(block.lines)
        _check_size(path, self._rows, self._widths)


def words_in(block: Block, rows: Any = slice(None)) -> tuple[Iterator[tuple[int, str]], np.ndarray]:
    """The different pairs of a column and a cell's text, and `[columns, rows]` indices into them."""
    texts, indices = block.distinct()
    keys = indices[:, rows] + len(texts) * np.arange(len(indices))[:, None]
    pairs, inverse = np.unique(keys, return_inverse=True)
    columns, places = np.divmod(pairs, len(texts))
    return zip(columns.tolist(), texts.take(places).to_pylist(), strict=True), inverse.reshape(keys.shape)


def inputs_of(table: Table, features: Sequence[Feature], marks: dict[str, str], *, new_words: bool) -> np.ndarray:
    """`[rows, inputs]`, with NaN for a number that is missing. `new_words` are no category; else they are refused."""
    first, words = starts(features), np.array(list(map(is_words, features)))
    x = np.zeros((len(table), first[-1]), np.float32)
    names, places = [feature["name"] for feature in features if not is_words(feature)], first[:-1][~words]
    ways = np.array([list(MARKS).index(marks[name]) for name in names], int)
    for span, block in table.blocks(names):
        values = readings(block)[0][ways, np.arange(len(names))]
        if (huge := np.argwhere(np.abs(values) > np.finfo(np.float32).max)).size:
            table.refuse(names[huge[0, 0]], span.start + huge[0, 1], "is too large for float32", "Mend or scale it")
        x[span, places] = values.T

    names, places = [feature["name"] for feature in features if is_words(feature)], first[:-1][words]
    categories = [feature["categories"] for feature in features if is_words(feature)]
    known = list(map(_places, categories))
    for span, block in table.blocks(names):
        pairs, inverse = words_in(block)
        chosen = np.array([_place(known[column], text) for column, text in pairs])[inverse]
        if not new_words and (new := np.argwhere(chosen < 0)).size:
            remedy = f"Training had {some(categories[new[0, 0]], 8):.200}"
            table.refuse(names[new[0, 0]], span.start + new[0, 1], "is new", remedy)
        columns, rows = np.nonzero(chosen >= 0)
        x[span.start + rows, places[columns] + chosen[columns, rows]] = 1
    return x


def fill(table: Table, x: np.ndarray, features: Sequence[Feature], counted: np.ndarray | None = None) -> dict[str, int]:
    """Fills the gaps of `x` in place. Gives their number in each column that has some, in the `counted` rows."""
    gaps, counts = np.isnan(x.min(0)), {}
    for feature, place in zip(features, starts(features), strict=False):
        if gaps[place]:
            empty = np.isnan(x[:, place])
            if "fill" not in feature:
                table.refuse(feature["name"], empty.argmax(), "has no value", "Mend or remove the row")
            x[empty, place] = feature["fill"]
            if count := np.count_nonzero(empty if counted is None else empty & counted):
                counts[feature["name"]] = int(count)
    return counts

"""Turns the cells of a table into a model's inputs: numbers as they are, and words one-hot."""

import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from robustlr.data._cells import Block
from robustlr.data._numbers import MARKS, readings
from robustlr.data._source import some
from robustlr.data._tables import Table

LARGEST_ARRAY = 2**31  # Bytes, of all rows' inputs.

Feature = dict[
    str, Any
]  # A column's `name`; and its `categories`, or its `decimal` mark and the `fill` of empty cells.


def is_words(feature: Feature) -> bool:
    return "categories" in feature


def category(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", cell).casefold().split())


def starts(features: Sequence[Feature]) -> np.ndarray:
    """The first input of each feature, and last the number of inputs."""
    return np.cumsum([0, *(len(feature["categories"]) if is_words(feature) else 1 for feature in features)])


def check_size(tables: Sequence[Table], features: Sequence[Feature]) -> None:
    rows, inputs = sum(map(len, tables)), int(starts(features)[-1])
    if 4 * rows * inputs > LARGEST_ARRAY:
        widest = sorted(filter(is_words, features), key=lambda feature: -len(feature["categories"]))
        remedy = f"leave out columns of many words, such as {widest[0]['name']:.60}" if widest else "fewer columns"
        raise ValueError(
            f"{str(tables[0].path)!r} makes {rows:,} rows of {inputs:,} inputs, {4 * rows * inputs / 2**30:.1f} GiB, "
            f"and the limit is {LARGEST_ARRAY / 2**30:g} GiB. Use fewer rows, or {remedy}."
        )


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
    known = [{word: n for n, word in enumerate(feature["categories"])} for feature in features if is_words(feature)]
    for span, block in table.blocks(names):
        pairs, inverse = words_in(block)
        chosen = np.array([known[column].get(category(text), -1) for column, text in pairs])[inverse]
        if not new_words and (new := np.argwhere(chosen < 0)).size:
            remedy = f"Training had {some(list(known[new[0, 0]]), 8):.200}"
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
                counts[feature["name"]] = count
    return counts

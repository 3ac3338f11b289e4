"""Reads the files that a finished model is asked about, as its training data was read."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from robustlr.data._assemble import channels_last
from robustlr.data._cells import column_name
from robustlr.data._features import read_unlabelled
from robustlr.data._listing import list_pictures, printable
from robustlr.data._npz import is_npz, read_arrays
from robustlr.data._picture_files import Picture
from robustlr.data._pictures import Recipe
from robustlr.data._plain_text import is_plain, text_lines
from robustlr.data._source import Reading, some
from robustlr.data._stream import Stream
from robustlr.data._tables import table_kind
from robustlr.data._text import texts_in
from robustlr.runtime import as_path


class Inputs(NamedTuple):
    """Each example's name, an array or a `Stream` of them, and what the reader filled in or left out."""

    names: list[str]
    x: Any
    notes: tuple[str, ...] = ()


def read_inputs(
    files: Sequence[str | os.PathLike[str]],
    shape: tuple[int, ...],
    reading: Reading,
    *,
    pixels: bool,
) -> list[Inputs]:
    """The examples of each file or folder. Neighbouring pictures share an entry.

    `reading.stored` is the model's `preprocessing`, and `pixels` says whether its inputs are such, in [0, 1].
    """
    preprocessing = reading.stored
    recipe = Recipe.of(preprocessing) if preprocessing and preprocessing["kind"] == "picture" else None
    from_files = bool(preprocessing and preprocessing.get("source"))
    entries: list[Inputs | list[Path]] = []
    unused: list[str] = []
    for path in map(as_path, files):
        if not path.exists():
            raise ValueError(f"{str(path)!r} does not exist.")
        if path.is_file() and table_kind(path):
            entries.append(_rows(path, preprocessing, reading))
        elif path.is_file() and is_npz(path):
            entries.append(_arrays(path, shape, pixels=pixels or recipe is not None, from_files=from_files))
        elif recipe is None:
            expected = "a table with its columns" if preprocessing else "an .npz file with the array x"
            raise ValueError(f"This model takes {expected}; got {str(path)!r}.")
        else:
            pictures, others = _pictures_in(path, recipe)
            unused += others
            if entries and isinstance(entries[-1], list):
                entries[-1] += pictures
            else:
                entries.append(pictures)
    inputs = [_pictures(entry, cast(Recipe, recipe)) if isinstance(entry, list) else entry for entry in entries]
    if unused:
        inputs[-1] = inputs[-1]._replace(notes=(*inputs[-1].notes, f"Left out, as no pictures: {some(unused)}."))
    return inputs


def read_new_texts(file: str | os.PathLike[str], columns: Sequence[str], encoding: str | None) -> Inputs:
    """The texts of a table's `columns`, or the lines of a .txt file. `x` has a list of texts for each column."""
    if not (path := as_path(file)).exists():
        raise ValueError(f"{str(path)!r} does not exist.")
    if not (path.is_file() and table_kind(path)):
        raise ValueError(f"This model takes a table of texts, or a .txt file with one a line; got {str(path)!r}.")
    if not is_plain(path, set(map(column_name, columns)), encoding):
        lines, texts = texts_in(path, columns, encoding)
    elif len(columns) > 1:
        raise ValueError(
            f"This model takes pairs, and {str(path)!r} is plain text. Give a table with {' and '.join(columns)}."
        )
    else:
        found = text_lines(path, encoding)
        lines, texts = list(found), [list(found.values())]
    empty = [line for line, text in zip(lines, texts[0], strict=True) if not text.strip()]
    notes = [f"{str(path)!r} has no text on line {some(empty)}, so that answer means nothing."] * bool(empty)
    return Inputs([f"{path}:{line}" for line in lines], texts, tuple(notes))


def _pictures_in(path: Path, recipe: Recipe) -> tuple[list[Path], list[str]]:
    """And the names of the other files."""
    if not path.is_dir():
        return [path], []
    (listing := list_pictures(path)).check_none_is_lost(rarer=recipe.fit != "crop")
    if not listing.pictures:
        raise ValueError(f"The folder {str(path)!r} holds no picture.")
    return [path / name for name in listing.pictures], [printable(str(path / name)) for name in listing.others]


def _pictures(paths: list[Path], recipe: Recipe) -> Inputs:
    names = list(map(str, paths))

    def read(number: int) -> np.ndarray:
        return recipe.read(Picture(paths[number], repr(names[number])))

    return Inputs(names, Stream(read, np.arange(len(paths)), recipe.shape, ""))


def _rows(path: Path, preprocessing: dict[str, Any] | None, reading: Reading) -> Inputs:
    if not preprocessing or preprocessing["kind"] != "table":
        remedy = " If it lists pictures, name their folder." if preprocessing else ""
        raise ValueError(f"{str(path)!r} is a table, and this model was not trained on one.{remedy}")
    return Inputs(*read_unlabelled(path, preprocessing, encoding=reading.encoding, decimal=reading.decimal))


def _arrays(path: Path, shape: tuple[int, ...], *, pixels: bool, from_files: bool) -> Inputs:
    arrays, names = read_arrays(path)
    if (x := arrays.get("x", arrays.get("x_test"))) is None:
        raise ValueError(f"{str(path)!r} must hold the array x or x_test, got {', '.join(names) or 'none'}.")
    if x.dtype.kind not in "biuf" or not x.size or channels_last(x).shape[1:] != shape or not np.isfinite(x).all():
        raise ValueError(f"{str(path)!r} must hold finite examples of shape {shape}, got {x.dtype} of shape {x.shape}.")
    x, names = channels_last(x), [f"{path}:{row}" for row in range(len(x))]
    # In training's arrays, bytes of 0 and 1 are black and white. In picture files both are black.
    if not pixels or (x.min() >= 0 and x.max() <= 1 and not (from_files and x.dtype == "u1")):
        return Inputs(names, x.astype(np.float32))
    if x.min() < 0 or x.max() > 255 or (x != np.round(x)).any():
        raise ValueError(f"{str(path)!r} must hold pixels, in [0, 1] or whole up to 255; got {x.min()} to {x.max()}.")
    return Inputs(names, x.astype(np.uint8))

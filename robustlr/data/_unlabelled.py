"""Reads the files that a finished model is asked about, as its training data was read."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from robustlr.data._assemble import channels_last
from robustlr.data._features import LARGEST_TABLE, encode
from robustlr.data._listing import list_pictures
from robustlr.data._npz import is_npz, read_arrays
from robustlr.data._paths import as_path
from robustlr.data._picture_files import Picture
from robustlr.data._pictures import Recipe
from robustlr.data._stream import Stream
from robustlr.data._tables import read_table, table_kind

Inputs = tuple[list[str], Any]  # Each example's name, and an array or a `Stream` of them.


def read_inputs(
    files: Sequence[str | os.PathLike[str]],
    shape: tuple[int, ...],
    preprocessing: dict[str, Any] | None,
    *,
    pixels: bool,
) -> list[Inputs]:
    """The examples of each file or folder. Neighbouring pictures share an entry.

    `pixels` says whether the model's inputs are such, in [0, 1].
    """
    recipe = Recipe.of(preprocessing) if preprocessing and preprocessing["kind"] == "picture" else None
    from_files = bool(preprocessing and preprocessing.get("source"))
    entries: list[Inputs | list[Path]] = []
    for path in map(as_path, files):
        if not path.exists():
            raise ValueError(f"{str(path)!r} does not exist.")
        if path.is_file() and table_kind(path):
            entries.append(_rows(path, preprocessing))
        elif path.is_file() and is_npz(path):
            entries.append(_arrays(path, shape, pixels=pixels or recipe is not None, from_files=from_files))
        elif recipe is None:
            expected = "a table with its columns" if preprocessing else "an .npz file with the array x"
            raise ValueError(f"This model takes {expected}; got {str(path)!r}.")
        elif entries and isinstance(entries[-1], list):
            entries[-1] += _pictures_in(path, recipe)
        else:
            entries.append(_pictures_in(path, recipe))
    return [_pictures(entry, cast(Recipe, recipe)) if isinstance(entry, list) else entry for entry in entries]


def _pictures_in(path: Path, recipe: Recipe) -> list[Path]:
    if not path.is_dir():
        return [path]
    (listing := list_pictures(path)).check_none_is_lost(rarer=recipe.fit != "crop")
    if not listing.pictures:
        raise ValueError(f"The folder {str(path)!r} holds no picture.")
    return [path / name for name in listing.pictures]


def _pictures(paths: list[Path], recipe: Recipe) -> Inputs:
    names = list(map(str, paths))
    return names, Stream(
        lambda n: recipe.read(Picture(paths[n], repr(names[n]))), np.arange(len(paths)), recipe.shape, ""
    )


def _rows(path: Path, preprocessing: dict[str, Any] | None) -> Inputs:
    if not preprocessing or preprocessing["kind"] != "table":
        raise ValueError(f"{str(path)!r} is a table, and this model was not trained on one.")
    table = read_table(path, [feature["name"] for feature in preprocessing["features"]], LARGEST_TABLE)
    return [f"{path}:{line}" for line in table.lines], encode(table, preprocessing["features"]).astype(np.float32)


def _arrays(path: Path, shape: tuple[int, ...], *, pixels: bool, from_files: bool) -> Inputs:
    arrays, names = read_arrays(path)
    if (x := arrays.get("x", arrays.get("x_test"))) is None:
        raise ValueError(f"{str(path)!r} must hold the array x or x_test, got {', '.join(names) or 'none'}.")
    if x.dtype.kind not in "biuf" or not x.size or channels_last(x).shape[1:] != shape or not np.isfinite(x).all():
        raise ValueError(f"{str(path)!r} must hold finite examples of shape {shape}, got {x.dtype} of shape {x.shape}.")
    x, names = channels_last(x), [f"{path}:{row}" for row in range(len(x))]
    # In training's arrays, bytes of 0 and 1 are black and white. In picture files both are black.
    if not pixels or (x.min() >= 0 and x.max() <= 1 and not (from_files and x.dtype == "u1")):
        return names, x.astype(np.float32)
    if x.min() < 0 or x.max() > 255 or (x != np.round(x)).any():
        raise ValueError(f"{str(path)!r} must hold pixels, in [0, 1] or whole up to 255; got {x.min()} to {x.max()}.")
    return names, x.astype(np.uint8)

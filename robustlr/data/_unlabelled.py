"""Reads the files that a finished model is asked about, as its training data was read."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from robustlr.data._assemble import channels_last
from robustlr.data._features import LARGEST_TABLE, encode
from robustlr.data._folders import check_none_is_lost, list_pictures
from robustlr.data._npz import is_npz, read_arrays
from robustlr.data._paths import as_path
from robustlr.data._pictures import read_picture
from robustlr.data._stream import Stream
from robustlr.data._tables import read_table, table_kind

Inputs = tuple[list[str], Any]  # Each example's name, and an array or a `Stream` of them.


def read_inputs(
    files: Sequence[str | os.PathLike[str]], shape: tuple[int, ...], preprocessing: dict[str, Any] | None
) -> list[Inputs]:
    """The examples of each file or folder. Neighbouring pictures share an entry."""
    entries: list[Inputs | list[Path]] = []
    for path in map(as_path, files):
        if not path.exists():
            raise ValueError(f"{str(path)!r} does not exist.")
        if path.is_file() and table_kind(path):
            entries.append(_rows(path, preprocessing))
        elif path.is_file() and is_npz(path):
            entries.append(_arrays(path, shape, preprocessing))
        elif not preprocessing or preprocessing["kind"] != "picture":
            expected = "a table with its columns" if preprocessing else "an .npz file with the array x"
            raise ValueError(f"This model takes {expected}; got {str(path)!r}.")
        elif entries and isinstance(entries[-1], list):
            entries[-1] += _pictures_in(path)
        else:
            entries.append(_pictures_in(path))
    return [_pictures(entry, shape) if isinstance(entry, list) else entry for entry in entries]


def _pictures_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    pictures, others = list_pictures(path)
    check_none_is_lost(path, pictures, others)
    if not pictures:
        raise ValueError(f"The folder {str(path)!r} holds no picture.")
    return [path / name for name in pictures]


def _pictures(paths: list[Path], shape: tuple[int, ...]) -> Inputs:
    names = list(map(str, paths))
    return names, Stream(lambda n: read_picture(paths[n], repr(names[n]), shape), np.arange(len(paths)), shape, "")


def _rows(path: Path, preprocessing: dict[str, Any] | None) -> Inputs:
    if not preprocessing or preprocessing["kind"] != "table":
        raise ValueError(f"{str(path)!r} is a table, and this model was not trained on one.")
    table = read_table(path, [feature["name"] for feature in preprocessing["features"]], LARGEST_TABLE)
    return [f"{path}:{line}" for line in table.lines], encode(table, preprocessing["features"]).astype(np.float32)


def _arrays(path: Path, shape: tuple[int, ...], preprocessing: dict[str, Any] | None) -> Inputs:
    arrays, names = read_arrays(path)
    if (x := arrays.get("x", arrays.get("x_test"))) is None:
        raise ValueError(f"{str(path)!r} must hold the array x or x_test, got {', '.join(names) or 'none'}.")
    if x.dtype.kind not in "biuf" or not x.size or channels_last(x).shape[1:] != shape or not np.isfinite(x).all():
        raise ValueError(f"{str(path)!r} must hold finite examples of shape {shape}, got {x.dtype} of shape {x.shape}.")
    x, names = channels_last(x), [f"{path}:{row}" for row in range(len(x))]
    if not preprocessing or preprocessing["kind"] != "picture" or (x.min() >= 0 and x.max() <= 1 and x.dtype != "u1"):
        return names, x.astype(np.float32)
    if x.min() < 0 or x.max() > 255 or (x != np.round(x)).any():
        raise ValueError(f"{str(path)!r} must hold pixels, in [0, 1] or whole up to 255; got {x.min()} to {x.max()}.")
    return names, x.astype(np.uint8)

"""Reads .npz files and folders of shards into named parts, with no interpretation of the arrays."""

import lzma
import re
import tokenize
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

_PARTS = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "dev": "dev",
    "test": "test",
}
_DAMAGE = (
    OSError,
    EOFError,
    ValueError,
    RuntimeError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
)


class Shard(NamedTuple):
    """Some inputs and labels; `origin` says where they are, for messages."""

    part: str | None
    x: np.ndarray
    y: np.ndarray
    origin: str
    classes: np.ndarray | None


def read_shards(path: Path) -> list[Shard]:
    """All shards of a file, or of a folder and its `train`, `test` and like subfolders."""
    if not path.is_dir():
        return _read_file(path, set())
    if not (files := data_files(path, lambda file: file.suffix.lower() == ".npz")):
        raise ValueError(f"The data folder {str(path)!r} holds no .npz file. Expected train*.npz and test*.npz.")
    return [shard for file, parts in files for shard in _read_file(file, parts)]


def data_files(path: Path, wanted: Callable[[Path], bool]) -> list[tuple[Path, set[str]]]:
    """A folder's files in their natural order, each with the parts that its name tells."""
    folders = [path, *(child for child in path.iterdir() if child.is_dir() and child.name.lower() in _PARTS)]
    files = [f for folder in folders for f in folder.iterdir() if wanted(f) and f.name[0] != "."]
    files.sort(key=lambda f: re.sub(r"\d+", lambda number: number[0].zfill(12), f.relative_to(path).as_posix()))
    return [(file, parts_named(file.relative_to(path))) for file in files]


def parts_named(relative: Path) -> set[str]:
    words = re.findall(r"[a-z]+", relative.as_posix().lower())
    return {_PARTS[word] for word in words if word in _PARTS}


def _read_file(path: Path, parts: set[str]) -> list[Shard]:
    arrays, names = _read_arrays(path)
    if len(parts) > 1 and "x" in arrays:
        raise ValueError(f"The name {str(path)!r} must tell one split, got {' and '.join(sorted(parts))}. Rename it.")
    shards = []
    for suffix, named in [("", min(parts, default=None)), *((f"_{word}", named) for word, named in _PARTS.items())]:
        x, y = arrays.get(f"x{suffix}"), arrays.get(f"y{suffix}")
        if x is not None and y is not None:
            shards.append(Shard(named, x, y, f"x{suffix} and y{suffix} of {str(path)!r}", arrays.get("classes")))
        elif x is not None or y is not None:
            raise ValueError(f"{str(path)!r} must hold both x{suffix} and y{suffix}, got {', '.join(names)}.")
    if not shards:
        raise ValueError(
            f"{str(path)!r} must hold the arrays x and y, or x_train, y_train, x_test and y_test; "
            f"got {', '.join(names) or 'none'}."
        )
    return shards


def _read_arrays(path: Path) -> tuple[dict[str, np.ndarray], list[str]]:
    """The arrays that we use, by lower-case name, and the names of all."""
    wanted = re.compile(rf"classes|[xy](_({'|'.join(_PARTS)}))?", re.IGNORECASE)
    try:
        with open(path, "rb") as file:
            if not zipfile.is_zipfile(file):
                raise zipfile.BadZipFile("it is not a complete .npz archive")
            file.seek(0)
            with np.load(file, allow_pickle=False) as archive:
                arrays = {name.lower(): np.asarray(archive[name]) for name in archive if wanted.fullmatch(name)}
                return arrays, list(archive)
    except _DAMAGE as error:
        reason = "it holds Python objects, and pickles are never loaded" if "pickle" in str(error) else error
        raise ValueError(
            f"Cannot read {str(path)!r}: {reason}. Copy it again, or write plain arrays with numpy.savez."
        ) from None

"""Reads .npz files and folders of shards into named parts, with no interpretation of the arrays."""

import lzma
import re
import tokenize
import zipfile
import zlib
from pathlib import Path

import numpy as np

from robustlr.data._source import PARTS, Shard, data_files, one_part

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


def is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def read_shards(path: Path) -> list[Shard]:
    """All shards of a file, or of a folder and its `train`, `test` and like subfolders."""
    files = data_files(path, is_npz) if path.is_dir() else [(path, set())]
    return [shard for file, parts in files for shard in _read_file(file, parts)]


def _read_file(path: Path, parts: set[str]) -> list[Shard]:
    arrays, names = read_arrays(path)
    part = one_part(path, parts) if "x" in arrays else None
    shards = []
    for suffix, named in [("", part), *((f"_{word}", named) for word, named in PARTS.items())]:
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


def read_arrays(path: Path) -> tuple[dict[str, np.ndarray], list[str]]:
    """The arrays that we use, by lower-case name, and the names of all."""
    wanted = re.compile(rf"classes|[xy](_({'|'.join(PARTS)}))?", re.IGNORECASE)
    try:
        with path.open("rb") as file:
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

"""Reads a folder of IDX files, in which MNIST and its relatives are published."""

import contextlib
import gzip
import math
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from robustlr.data._sizes import check_unzipped, declared_bytes
from robustlr.data._source import Shard, data_files, one_part

_NAME = re.compile(r"(?P<stem>.*)(?P<role>images|labels)[-._]idx\d[-._]\w+(\.gz)?", re.IGNORECASE)
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def is_idx(path: Path) -> bool:
    return _NAME.fullmatch(path.name) is not None and path.is_file()


def read_idx(folder: Path) -> list[Shard]:
    pairs: dict[tuple[Path, str | None], dict[str, Path]] = {}
    for file, parts in data_files(folder, is_idx):
        name = _NAME.fullmatch(file.name)
        assert name
        part = one_part(file, parts | ({"test"} if "t10k" in file.name.lower() else set()))
        # Of a file and its gzipped copy, the first will do.
        pairs.setdefault((file.with_name(f"{name['stem'].lower()}_"), part), {}).setdefault(name["role"].lower(), file)
    shards = []
    for (_, part), files in pairs.items():
        if missing := {"images", "labels"} - set(files):
            raise ValueError(f"{str(min(files.values()))!r} has no file of {min(missing)} beside it.")
        origin = f"{str(files['images'])!r} and its labels"
        told = files["images"].relative_to(folder).as_posix()
        told_by = told if part and "t10k" not in told.lower() else None
        shards.append(Shard(part, _array(files["images"]), _array(files["labels"]), origin, None, told_by=told_by))
    return shards


def _array(path: Path) -> np.ndarray:
    with _opened(path) as (file, stored):
        shape, dtype = _header(file)
    check_unzipped(f"The array of {str(path)!r}", declared_bytes(shape, dtype.itemsize), stored)
    start, expected = 4 + 4 * len(shape), math.prod(shape) * dtype.itemsize
    with _opened(path) as (file, _):
        file.seek(start)
        if len(content := file.read(expected + 1)) != expected:
            found = f"{start + len(content):,}" if len(content) < expected else "more"
            raise ValueError(f"it has {found} bytes, and its header promises {start + expected:,}")
        return np.frombuffer(content, dtype).reshape(shape).astype(dtype.newbyteorder("="))


def _header(file: Any) -> tuple[list[int], np.dtype]:
    magic = file.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _TYPES:
        raise ValueError("it has no IDX header")
    return np.frombuffer(file.read(4 * magic[3]), ">u4", magic[3]).tolist(), np.dtype(_TYPES[magic[2]])


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, int]]:
    """The file, unzipped as it is read, and its size as it is stored."""
    try:
        with path.open("rb") as stored:
            zipped, size = stored.read(2) == b"\x1f\x8b", stored.seek(0, os.SEEK_END)  # Browsers unzip, and keep .gz.
            stored.seek(0)
            with gzip.open(stored) if zipped else stored as file:
                yield file, size
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise ValueError(f"Cannot read {str(path)!r}: {error}. Copy it again.") from None

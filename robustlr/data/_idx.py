"""Reads a folder of IDX files, in which MNIST and its relatives are published."""

import gzip
import math
import re
import zlib
from pathlib import Path

import numpy as np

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
        shards.append(Shard(part, _array(files["images"]), _array(files["labels"]), origin, None))
    return shards


def _array(path: Path) -> np.ndarray:
    try:
        content = path.read_bytes()
        content = gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content  # Browsers unzip, and keep .gz.
        if len(content) < 4 or content[:2] != b"\0\0" or content[2] not in _TYPES:
            raise ValueError("it has no IDX header")
        shape, dtype = np.frombuffer(content, ">u4", content[3], 4).tolist(), np.dtype(_TYPES[content[2]])
        start = 4 + 4 * len(shape)
        if (expected := start + math.prod(shape) * dtype.itemsize) != len(content):
            raise ValueError(f"it has {len(content):,} bytes, and its header promises {expected:,}")
        return np.frombuffer(content, dtype, offset=start).reshape(shape).astype(dtype.newbyteorder("="))
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise ValueError(f"Cannot read {str(path)!r}: {error}. Copy it again.") from None

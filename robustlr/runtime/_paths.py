"""Paths, whether on this machine or in a bucket."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from robustlr.runtime import buckets
from robustlr.runtime.buckets import UNFINISHED, in_bucket


def as_path(path: str | os.PathLike[str]) -> Path:
    return buckets.address(name) if in_bucket(name := os.fspath(path)) else Path(name).expanduser()


def entries(folder: Path) -> list[Path]:
    """What a folder holds. One that is not there holds nothing."""
    if in_bucket(folder):
        return [folder / name for name in buckets.names_in(folder)]
    return list(folder.iterdir()) if folder.is_dir() else []


@contextlib.contextmanager
def local_copy(path: Path) -> Iterator[Path]:
    """A file or a folder on this machine: itself, or a download that lasts as long as the block."""
    if not in_bucket(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        buckets.download(path, copy := Path(scratch, path.name))
        yield copy


def is_taken(folder: Path) -> bool:
    """Whether something has that name. What is left of an upload that was cut off gives way."""
    if buckets.is_unfinished(folder):
        buckets.remove(folder)
    return folder.exists()


def remove_folder(folder: Path) -> None:
    """If it is cut short, `clear_unfinished` knows what is left."""
    if in_bucket(folder):
        buckets.remove(folder)
    else:
        shutil.rmtree(folder.rename(folder.with_name(f"{folder.name}.delete-tmp")))


def rename_folder(folder: Path, name: str) -> None:
    if in_bucket(folder):
        with local_copy(folder) as copy:
            buckets.upload(copy, folder.with_name(name))
        buckets.remove(folder)
    else:
        folder.rename(folder.with_name(name))


def clear_unfinished(folder: Path) -> None:
    """Removes the subfolders that a killed process was writing or removing."""
    for entry in entries(folder):
        if in_bucket(entry) and entry.name.endswith(UNFINISHED):
            buckets.remove(entry.with_name(entry.name.removesuffix(UNFINISHED)))
        elif not in_bucket(entry) and re.search(r"\.(orbax-checkpoint|delete)-tmp", entry.name):
            shutil.rmtree(entry)

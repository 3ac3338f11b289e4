"""Paths on this machine or in a bucket. A bucket writes one object whole, but has no folders, renaming or locks."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import fsspec
from etils import epath

UNFINISHED = ".unfinished"  # The suffix of an object that marks the folder of its name as incomplete.

_CLIENTS = {"gs": ("gcs", "gcsfs"), "s3": ("s3", "s3fs")}


def in_bucket(path: object) -> bool:
    return re.match(r"\w{2,}://", str(path)) is not None


def as_path(path: str | os.PathLike[str]) -> Path:
    """A bucket's address becomes an `epath.Path`, which has the methods of `Path` that we use."""
    if not in_bucket(name := os.fspath(path)):
        return Path(name).expanduser()
    scheme, _, rest = name.partition("://")
    if scheme not in _CLIENTS or not rest.strip("/"):
        raise ValueError(f"{name!r} must be a path, gs://BUCKET/... or s3://BUCKET/... Mount any other storage.")
    protocol, client = _CLIENTS[scheme]
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError:
        raise ValueError(f"{name!r} needs its bucket's client. Run: pip install {client}") from None
    # A remembered listing would hide what another host has written.
    fsspec.config.conf.setdefault(protocol, {}).setdefault("use_listings_cache", False)
    return cast(Path, epath.Path(name))


def entries(folder: Path) -> list[Path]:
    """What a folder holds. One that is not there, as an empty one in a bucket, holds nothing."""
    return [entry for entry in folder.iterdir() if entry != folder] if folder.is_dir() else []


def files_below(folder: Path) -> list[str]:
    """The relative names of a bucket's objects at any depth."""
    tree = epath.Path(folder).walk()
    # The clients' listings name no scheme, and count the bucket as a folder.
    depth = len(re.sub(r"^\w+://", "", str(folder)).split("/"))
    places = ((re.sub(r"^\w+://", "", str(root)).split("/")[depth:], names) for root, _, names in tree)
    return ["/".join([*place, name]) for place, names in places for name in names if name]


@contextlib.contextmanager
def local_copy(path: Path) -> Iterator[Path]:
    """A file or a folder on this machine: itself, or a download that lasts as long as the block."""
    if not in_bucket(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, path.name)
        if path.is_file():
            _copy(path, copy)
        elif not _mark(path).exists():
            for name in files_below(path):
                _copy(path / name, copy / name)
        yield copy


def upload(local: Path, folder: Path) -> None:
    with _marked(folder):
        for file in filter(Path.is_file, local.rglob("*")):
            _copy(file, folder / file.relative_to(local).as_posix())


def remove_folder(folder: Path) -> None:
    """If it is cut short, `clear_unfinished` knows what is left."""
    if in_bucket(folder):
        with _marked(folder):
            epath.Path(folder).rmtree(missing_ok=True)
    else:
        shutil.rmtree(folder.rename(folder.with_name(f"{folder.name}.delete-tmp")))


def rename_folder(folder: Path, name: str) -> None:
    if in_bucket(folder):
        with local_copy(folder) as copy:
            upload(copy, folder.with_name(name))
        remove_folder(folder)
    else:
        folder.rename(folder.with_name(name))


def clear_unfinished(folder: Path) -> None:
    """Removes the subfolders that a killed process was writing or removing."""
    for entry in entries(folder):
        if entry.name.endswith(UNFINISHED) and in_bucket(entry):
            remove_folder(entry.with_name(entry.name.removesuffix(UNFINISHED)))
        elif re.search(r"\.(orbax-checkpoint|delete)-tmp", entry.name) and not in_bucket(entry):
            shutil.rmtree(entry)


@contextlib.contextmanager
def _marked(folder: Path) -> Iterator[None]:
    _mark(folder).write_bytes(b"")
    yield
    _mark(folder).unlink()


def _mark(folder: Path) -> Path:
    return folder.with_name(folder.name + UNFINISHED)


def _copy(source: Path, target: Path) -> None:
    if not in_bucket(target):
        target.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as reader, target.open("wb") as writer:
        shutil.copyfileobj(reader, writer)

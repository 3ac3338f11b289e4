"""Object stores. A bucket writes one object whole, but has no folders, no renaming and no locks."""

import contextlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import fsspec
from etils import epath

UNFINISHED = ".unfinished"  # The suffix of an object that marks the folder of its name as incomplete.
LOCK = ".lock"

_CLIENTS = {"gs": ("gcs", "gcsfs"), "s3": ("s3", "s3fs")}
_reached: set[tuple[str, str]] = set()
_claims: dict[Path, bytes] = {}


def in_bucket(path: object) -> bool:
    return re.match(r"\w{2,}://", str(path)) is not None


def address(name: str) -> Path:
    """An `epath.Path`, which has the methods of `Path` that we use."""
    scheme, _, key = name.partition("://")
    if scheme not in _CLIENTS or not key.strip("/"):
        raise ValueError(f"{name!r} must be a path, gs://BUCKET/... or s3://BUCKET/... Mount any other storage.")
    if re.search(r"[*?\[]", key):
        raise ValueError(f"{name!r} has one of * ? [, which a bucket's client reads as a pattern. Choose another name.")
    protocol, package = _CLIENTS[scheme]
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError:
        raise ValueError(f"{name!r} needs its bucket's client. Run: pip install {package}") from None
    os.environ.setdefault("EPATH_USE_TF", "0")  # Or TensorFlow would be the client, wherever it is installed.
    # A remembered listing would hide what another host has written.
    fsspec.config.conf.setdefault(protocol, {}).setdefault("use_listings_cache", False)
    path, bucket = cast(Path, epath.Path(name)), (scheme, key.partition("/")[0])
    if bucket not in _reached:  # Missing credentials show here, and not as a missing file.
        with reaching(path), contextlib.suppress(FileNotFoundError):
            _client(path).info(str(path))
        _reached.add(bucket)
    return path


@contextlib.contextmanager
def reaching(path: Path) -> Iterator[None]:
    """The clients raise many kinds of error, plain `Exception` among them."""
    try:
        yield
    except FileNotFoundError:
        raise
    except Exception as error:
        raise ConnectionError(f"Cannot reach {str(path)!r}: {str(error).rstrip('.')}.") from error


def names_in(folder: Path, *, deep: bool = False) -> list[str]:
    """The names in a folder or, if `deep`, those of its objects at any depth. epath's listings would hide a failure."""
    client, prefix = _client(folder), str(folder).partition("://")[2].rstrip("/") + "/"
    try:
        with reaching(folder):
            keys = client.find(str(folder)) if deep else client.ls(str(folder), detail=False)
    except FileNotFoundError:
        return []
    # An empty object whose key ends in a slash stands for a folder.
    names = (key.removeprefix(prefix) for key in keys if key.startswith(prefix) and not (deep and key.endswith("/")))
    return sorted({name.rstrip("/") for name in names} - {""})


def download(path: Path, local: Path) -> None:
    """An object or a folder. One that is missing or unfinished gives nothing."""
    if names := names_in(path, deep=True):
        for name in () if is_unfinished(path) else names:
            _copy(path / name, local / name)
    else:
        with contextlib.suppress(FileNotFoundError):
            _copy(path, local)


def upload(local: Path, folder: Path) -> None:
    with _marked(folder):
        for file in filter(Path.is_file, local.rglob("*")):
            _copy(file, target := folder / file.relative_to(local).as_posix())
            try:
                check_held(target)
            except ValueError:  # The new job may have cleared the folder while this object was on its way.
                target.unlink(missing_ok=True)
                raise


def remove(folder: Path) -> None:
    with _marked(folder):
        for name in names_in(folder, deep=True):
            with reaching(folder):
                (folder / name).unlink(missing_ok=True)


def is_unfinished(folder: Path) -> bool:
    return in_bucket(folder) and _mark(folder).name in names_in(folder.parent)


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """A bucket cannot tell whether a job is alive. So the newest takes the folder, and `check_held` stops the other."""
    claim = secrets.token_hex(16).encode()
    write(folder / LOCK, claim)
    _claims[folder] = claim
    try:
        yield
    finally:
        _claims.pop(folder, None)


def write(path: Path, content: bytes) -> None:
    check_held(path)
    with reaching(path):
        path.write_bytes(content)
    check_held(path)  # Whoever takes over from here on sees the object, so a ledger's charge is never missed.


def check_held(path: Path) -> None:
    for folder in _claims.keys() & set(path.parents):
        with reaching(folder):
            holder = (folder / LOCK).read_bytes()
        if holder != _claims[folder]:
            raise ValueError(f"Another job has taken over {str(folder)!r}, so this one stops.")


@contextlib.contextmanager
def _marked(folder: Path) -> Iterator[None]:
    write(_mark(folder), b"")
    yield
    with reaching(folder):
        _mark(folder).unlink()


def _mark(folder: Path) -> Path:
    return folder.with_name(folder.name + UNFINISHED)


def _client(path: Path) -> Any:
    return fsspec.filesystem(_CLIENTS[str(path).partition(":")[0]][0])


def _copy(source: Path, target: Path) -> None:
    with reaching(source if in_bucket(source) else target), source.open("rb") as reader:
        if not in_bucket(target):
            target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as writer:
            shutil.copyfileobj(reader, writer)

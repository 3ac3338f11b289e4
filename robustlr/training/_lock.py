"""Keeps a folder to one job at a time."""

import contextlib
import secrets
from collections.abc import Iterator
from pathlib import Path

import filelock

from robustlr.data._paths import in_bucket
from robustlr.training import _hosts

_LOCK = ".lock"
_claims: dict[Path, bytes] = {}


@contextlib.contextmanager
def locked(path: Path, option: str, *, wait: bool = False) -> Iterator[None]:
    """Creates the folder that `option` names, and keeps other jobs out until this one ends, however it ends.

    A bucket cannot tell whether a job is alive. There the newest takes the folder, and `check_held` stops the other.
    """

    def acquire() -> None:
        try:
            if in_bucket(path):
                stack.enter_context(_claimed(path))
            else:
                path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(path / _LOCK, blocking=wait))
        except filelock.Timeout:
            raise ValueError(
                f"Another process is working in {str(path)!r}. Wait, or choose another {option}."
            ) from None
        except OSError as error:
            raise ValueError(f"{option} {str(path)!r} cannot be written: {error.strerror or error}.") from None

    with contextlib.ExitStack() as stack:
        _hosts.on_first(acquire)
        _hosts.check_shared(path, option)
        yield


def check_held(path: Path) -> None:
    """Refuses a path inside a bucket's folder that another job has taken from this one."""
    for folder in _claims.keys() & set(path.parents):
        if (folder / _LOCK).read_bytes() != _claims[folder]:
            raise ValueError(f"Another job has taken over {str(folder)!r}, so this one stops.")


@contextlib.contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    claim = secrets.token_hex(16).encode()
    (folder / _LOCK).write_bytes(claim)
    _claims[folder] = claim
    try:
        yield
    finally:
        _claims.pop(folder, None)

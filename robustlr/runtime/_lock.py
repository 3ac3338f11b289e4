"""Keeps a folder to one job at a time."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from robustlr.runtime import hosts
from robustlr.runtime.buckets import LOCK, claimed, in_bucket


@contextlib.contextmanager
def locked(path: Path, option: str, *, wait: bool = False, remedy: str | None = None) -> Iterator[None]:
    """Creates the folder that `option` names, and keeps other jobs out until this one ends, however it ends."""

    def acquire() -> None:
        try:
            if in_bucket(path):
                stack.enter_context(claimed(path))
            else:
                path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(path / LOCK, blocking=wait))
        except filelock.Timeout:
            advice = remedy or f"Wait, or choose another {option}."
            raise ValueError(f"Another process is working in {str(path)!r}. {advice}") from None
        except OSError as error:
            raise ValueError(f"{option} {str(path)!r} cannot be written: {error.strerror or error}.") from None

    with contextlib.ExitStack() as stack:
        hosts.on_first(acquire)
        hosts.check_shared(path, option)
        yield

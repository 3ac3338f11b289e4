"""Small files of figures, by which a script resumes and its processes divide the work."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from robustlr import data
from robustlr.data import fingerprint
from robustlr.runtime import hosts
from robustlr.store import write_whole

Record = dict[str, Any]

FORMAT_VERSION = 1


def digest(settings: Any) -> str:
    return hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:8]


@functools.cache
def whole_fingerprint(source: str) -> str:
    """That of a data set before any validation split."""
    return fingerprint(data.load(source, validation=0))


def recorded(out: Path, name: str, measure: Callable[[], Record], *, work: bool) -> Record | None:
    """What `measure` gives, now or earlier. None if it is missing, and `work` is off or another process has it."""
    path = out / "records" / f"{name}.json"
    if work and read_record(path) is None:
        with claimed(out, name) as ours:
            if ours and read_record(path) is None:
                write_whole(path, (json.dumps(measure()) + "\n").encode())
    return read_record(path)


def read_record(path: Path) -> Record | None:
    return hosts.decided(lambda: json.loads(path.read_text()) if path.exists() else None)


@contextlib.contextmanager
def claimed(out: Path, name: str) -> Iterator[bool]:
    """Whether this job may work on that record. All processes of a `--distributed` one get the same answer."""
    for folder in ("records", "runs"):
        (out / folder).mkdir(parents=True, exist_ok=True)
    hosts.check_shared(out, "--out")
    with contextlib.ExitStack() as stack:
        ours = False
        if hosts.is_first():
            with contextlib.suppress(filelock.Timeout):
                stack.enter_context(filelock.FileLock(out / "runs" / f".{name}.lock", blocking=False))
                ours = True
        yield hosts.anywhere(ours)

"""Small files of figures, by which a script resumes and its processes divide the work."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from experiments.harness.logbook import FORMAT_VERSION
from robustlr import data
from robustlr.data import fingerprint
from robustlr.runtime import hosts
from robustlr.store import write_whole

Record = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Workspace:
    """Where a study finds its data, and keeps its runs and records.

    Attributes:
        out: It holds the folders `runs` and `records`.
        sources: The place of each data set, by its name.
        study: The study's name.
        work: Without it, only finished records are read.
    """

    out: Path
    sources: Mapping[str, str] = dataclasses.field(default_factory=dict)
    study: str = ""
    work: bool = True

    def recorded(
        self, name: str, measure: Callable[[], Record], complete: Callable[[Record], bool] = bool
    ) -> Record | None:
        """What `measure` gives, now or earlier. None if it is missing, and `work` is off or another process has it.

        A record that is not `complete` counts as missing.
        """

        def finished() -> Record | None:
            return record if (record := self.read(name)) and complete(record) else None

        if self.work and not finished():
            with self._claimed(name) as ours:
                if ours and not finished():
                    content = json.dumps({"format_version": FORMAT_VERSION} | measure()) + "\n"
                    write_whole(self.path(name), content.encode())
        return finished()

    def read(self, name: str) -> Record | None:
        path = self.path(name)
        return hosts.decided(lambda: json.loads(path.read_text()) if path.exists() else None)

    def path(self, name: str) -> Path:
        return self.out / "records" / f"{name}.json"

    def folder(self, name: str) -> Path:
        return self.out / "runs" / name

    @contextlib.contextmanager
    def _claimed(self, name: str) -> Iterator[bool]:
        """Whether this job may work on that record. All processes of a `--distributed` one get the same answer."""
        for folder in ("records", "runs"):
            (self.out / folder).mkdir(parents=True, exist_ok=True)
        hosts.check_shared(self.out, "--out")
        with contextlib.ExitStack() as stack:
            ours = False
            if hosts.is_first():
                with contextlib.suppress(filelock.Timeout):
                    stack.enter_context(filelock.FileLock(self.folder(f".{name}.lock"), blocking=False))
                    ours = True
            yield hosts.anywhere(ours)


@functools.cache
def whole_fingerprint(source: str) -> str:
    """That of a data set before any validation split."""
    return fingerprint(data.load(source, validation=0))

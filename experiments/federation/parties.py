"""A coordinator and its sites as separate processes on loopback, started by the commands that users type."""

import contextlib
import dataclasses
import json
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

COORDINATOR = "coordinator"
SITES = "north", "south", "west"


def write_digits(folder: Path, names: Sequence[str] = SITES) -> dict[str, Path]:
    """A file for each site with its share of the training digits, and one of test digits for the coordinator."""
    from robustlr import data

    digits, files = data.load("digits", validation=0), {}
    shares = {name: digits.train.take(slice(place, None, len(names))) for place, name in enumerate(names)}
    folder.mkdir(parents=True, exist_ok=True)
    for name, split in (shares | {COORDINATOR: digits.test}).items():
        files[name] = folder / f"{name}.npz"
        np.savez(files[name], x=split.x, y=split.y)
    return files


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


@dataclasses.dataclass
class Parties:
    """The run folder is `out`, and the invitations, ledgers and logs are in `folder`.

    Attributes:
        data: Each party's rows.
        flags, site_flags: Those of `robustlr coordinate` and of `robustlr site`.
        output: Where the coordinator prints, if not to its log.
    """

    out: Path
    folder: Path
    data: Mapping[str, Path]
    flags: Sequence[str]
    site_flags: Sequence[str] = ("--epsilon", "6")
    output: IO[str] | None = None
    address: str = dataclasses.field(default_factory=free_address)
    processes: dict[str, subprocess.Popen[bytes]] = dataclasses.field(default_factory=dict)

    @property
    def sites(self) -> list[str]:
        return [name for name in self.data if name != COORDINATOR]

    def start(self, name: str) -> None:
        own: list[Any] = ["site", self.invitation(name), *self.site_flags]
        own += [] if "--no-privacy" in own else ["--ledger", self.folder / f"{name}-ledger"]
        if name == COORDINATOR:
            own = ["coordinate", "--sites", *self.sites, "--address", self.address, "--out", self.out]
            own += ["--invitations", self.folder / "invitations", *self.flags]
        self.folder.mkdir(parents=True, exist_ok=True)
        with self.log(name).open("a") as log:
            output = self.output if name == COORDINATOR and self.output else log
            command = [sys.executable, "-m", "robustlr", *map(str, own), "--data", str(self.data[name])]
            self.processes[name] = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT)

    def kill(self, name: str) -> None:
        self.processes[name].kill()
        self.processes.pop(name).wait()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Starts all, and stops those that are left at the end. A finished run needs no sites."""
        try:
            for name in self.sites:
                self.invitation(name).unlink(missing_ok=True)  # It has the address of an earlier start.
            self.start(COORDINATOR)
            self.wait_until(lambda: all(self.invitation(name).exists() for name in self.sites) or self.is_over())
            for name in () if self.is_over() else self.sites:
                self.start(name)
            yield
        finally:
            for name in list(self.processes):
                self.kill(name)

    def finish(self, seconds: float = 3600) -> dict[str, Any]:
        """The report."""
        self.wait_until(self.is_over, seconds)
        report: dict[str, Any] = json.loads((self.out / "report.json").read_text())
        return report

    def wait_until(self, done: Callable[[], object], seconds: float = 3600) -> None:
        deadline = time.monotonic() + seconds
        while not done():
            for name, process in self.processes.items():
                if process.poll():
                    raise RuntimeError(f"{name} has failed. {self.log(name).read_text()[-2000:]}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"Nothing came of {seconds:g} seconds. The logs are in {self.folder}.")
            time.sleep(0.02)

    def is_over(self) -> bool:
        return self.processes[COORDINATOR].poll() == 0

    def rounds(self) -> int:
        """Those that are stored."""
        return stored_rounds(self.out)

    def account(self, name: str) -> dict[str, Any] | None:
        """The site's account as it is on disk, if it has spent anything."""
        if not (path := self.folder / f"{name}-ledger" / "ledger.json").exists():
            return None
        (run,) = json.loads(path.read_text())["runs"].values()
        return dict(run["ledger"]["accounts"][0])

    def waits(self, name: str) -> list[float]:
        """The seconds for which a private site has held each answer."""
        return list(map(float, re.findall(r"waits ([\d.]+) s", self.log(name).read_text())))

    def invitation(self, name: str) -> Path:
        return self.folder / "invitations" / f"{name}.invitation"

    def log(self, name: str) -> Path:
        return self.folder / f"{name}.log"


def stored_rounds(run: Path) -> int:
    return len((run / "metrics.jsonl").read_text().splitlines()) if (run / "metrics.jsonl").exists() else 0

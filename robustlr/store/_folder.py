"""The run folder. Every file in it appears whole or not at all, so a run may be killed at any moment."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from robustlr._tree import PyTree
from robustlr.runtime import (
    as_path,
    buckets,
    clear_unfinished,
    entries,
    hosts,
    in_bucket,
    locked,
    remove_folder,
    rename_folder,
)
from robustlr.store import checkpoints
from robustlr.store._tensorboard import TensorBoard
from robustlr.store._upgrade import upgraded, upgraded_history

FORMAT_VERSION = 1
KEPT_CHECKPOINTS = 2


def write_whole(path: Path, content: bytes, *, secret: bool = False) -> None:
    """Returns once the file would outlast a power cut. Only its owner can read a `secret` one."""

    def write() -> None:
        partial = path.with_name(f".{path.name}.partial")
        try:
            with open(partial, "wb", opener=functools.partial(os.open, mode=0o600 if secret else 0o666)) as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            partial.unlink(missing_ok=True)
            raise OSError(f"Cannot write {str(path)!r}: {error.strerror}.") from error
        partial.replace(path)
        if os.name == "posix":
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    hosts.on_first(functools.partial(buckets.write, path, content) if in_bucket(path) else write)


class RunFolder:
    def __init__(self, path: str | os.PathLike[str], *, tensorboard: bool = False) -> None:
        self.path = as_path(path)
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.best = self.path / "best"
        self._board = TensorBoard(self.path / "tensorboard") if tensorboard else None

    def read_json(self, name: str, *, as_stored: bool = False) -> dict[str, Any] | None:
        """One of the folder's JSON files in today's form unless `as_stored`. None if it is not there."""
        path = self.path / name
        if not path.is_file():
            return None
        try:
            content = json.loads(path.read_text(encoding="utf-8"))
            if content["format_version"] == FORMAT_VERSION:
                return content if as_stored else upgraded(name, content)
        except (ValueError, KeyError, TypeError):
            remedy = "Choose another --out" if name == "run.json" else "Remove it, and repeat the command that made it"
            raise ValueError(f"{str(path)!r} is damaged, or was not written by robustlr. {remedy}.") from None
        raise checkpoints.later_version(content["format_version"], FORMAT_VERSION, path)

    def read_metrics(self) -> list[dict[str, Any]]:
        """The epochs or rounds so far; none if their file is missing or damaged."""
        try:
            lines = (self.path / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
            return upgraded_history(list(map(json.loads, lines)))
        except (FileNotFoundError, ValueError):
            return []

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        self.write(name, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2, allow_nan=False) + "\n")

    def write(self, name: str, text: str) -> None:
        write_whole(self.path / name, text.encode())

    def write_metrics(self, history: list[dict[str, Any]]) -> None:
        rows = (json.dumps({"format_version": FORMAT_VERSION, **row}, allow_nan=False) + "\n" for row in history)
        self.write("metrics.jsonl", "".join(rows))
        if board := self._board:
            hosts.on_first(lambda: board.write(history))

    @contextlib.contextmanager
    def locked(self, *, wait: bool = False) -> Iterator[None]:
        """Creates the folder, keeps other processes out, and clears what a killed one left half written."""
        with locked(self.path, "--out", wait=wait):
            for place in (self.path, self.checkpoints, self.best):
                hosts.on_first(functools.partial(clear_unfinished, place))
            try:
                yield
            finally:
                if self._board:
                    self._board.close()

    def save_checkpoint(self, step: int, state: PyTree, history: list[dict[str, Any]]) -> None:
        checkpoints.save(self.checkpoints / str(step), state, notes={"history": history})
        for old in _numbered(self.checkpoints)[KEPT_CHECKPOINTS:]:
            _remove(self.checkpoints / str(old))

    def vacate_best(self, epoch: int) -> Path:
        """The place for that epoch's model. One that a killed run stored after its last checkpoint gives way."""
        if epoch in _numbered(self.best):
            _remove(self.best / str(epoch))
        return self.best / str(epoch)

    def prune_best(self, needed: Collection[int]) -> None:
        for epoch in _numbered(self.best):
            if epoch not in needed:
                _remove(self.best / str(epoch))

    def load_checkpoint(
        self, template: Callable[[], PyTree], say: Callable[[str], None]
    ) -> tuple[int, PyTree, list[dict[str, Any]]] | None:
        """The newest checkpoint that can be read. Damaged ones that are newer are set aside, never deleted."""
        damaged: list[Path] = []
        for step in _numbered(self.checkpoints):
            path = self.checkpoints / str(step)
            try:
                checkpoint = checkpoints.read(path)
            except checkpoints.DamagedCheckpointError:
                damaged.append(path)
                continue
            for bad in damaged:
                say(f"The checkpoint {bad.name} is damaged. It is kept as {_set_aside(bad)}.")
            return step, checkpoints.fill(template(), checkpoint), upgraded_history(checkpoint.notes["history"])
        if damaged:
            raise ValueError(f"Every checkpoint in {str(self.checkpoints)!r} is damaged. Remove them to start again.")
        return None

    def factorised_kernels(self) -> frozenset[str] | None:
        """The paths of those in the newest checkpoint that can be read. None if there is none."""
        for step in _numbered(self.checkpoints):
            with contextlib.suppress(checkpoints.DamagedCheckpointError):
                names = checkpoints.read(self.checkpoints / str(step)).layouts
                return frozenset(name.removeprefix("params/") for name in names if name.startswith("params/"))
        return None

    def is_finished(self, product: Path, read: Callable[[Path], object], say: Callable[[str], None]) -> bool:
        """Whether the run has its reports, and a model that reads back. A damaged one makes way for a new one."""
        try:
            if product.exists():
                hosts.on_first(lambda: read(product))
        except ValueError as error:
            if not _numbered(self.checkpoints):
                raise ValueError(
                    f"{str(product)!r} cannot be read, and the run has no checkpoint to rebuild it from. Put either "
                    "back, or remove it to train again."
                ) from error
            say(f"The run's {product.name} is damaged. It is kept as {_set_aside(product)}, and rebuilt.")
        return all(path.exists() for path in (product, self.path / "report.html", self.path / "report.json"))


def _numbered(folder: Path) -> list[int]:
    """The steps or epochs that it has a subfolder for, newest first."""
    return hosts.decided(lambda: sorted((int(p.name) for p in entries(folder) if p.name.isdecimal()), reverse=True))


def _set_aside(folder: Path) -> Path:
    name = f"{folder.name}.damaged-{sum('.damaged-' in entry.name for entry in entries(folder.parent))}"
    hosts.on_first(functools.partial(rename_folder, folder, name))
    return folder.with_name(name)


def _remove(folder: Path) -> None:
    hosts.on_first(lambda: remove_folder(folder))

"""The figures of metrics.jsonl as TensorBoard's scalars."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from robustlr.runtime import in_bucket

_COUNTERS = "epoch", "step", "round", "clients"


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        if importlib.util.find_spec("tensorboardX") is None:
            raise ValueError("--tensorboard needs an extra. In robustlr's folder, run: pip install '.[tensorboard]'")
        if in_bucket(folder):
            raise ValueError("--tensorboard cannot append to a bucket's files. Leave it out, or mount the bucket.")
        self._folder, self._written = folder, 0
        self._writer: Any = None

    def write(self, history: list[dict[str, Any]]) -> None:
        """The rows that are new. The first call replaces an earlier process's files, which may have lost steps."""
        from tensorboardX import SummaryWriter

        if self._writer is None:
            for stale in self._folder.glob("events.out.tfevents.*"):
                stale.unlink()
            self._writer = SummaryWriter(str(self._folder))
        for row in history[self._written :]:
            clock = 1.0 if row["seconds"] is None else None  # A private run's times are not covered.
            for name, value in _scalars({name: value for name, value in row.items() if name not in _COUNTERS}):
                self._writer.add_scalar(name, value, row.get("step", row.get("round")), walltime=clock)
        self._writer.flush()
        self._written = len(history)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


def _scalars(figures: Any, prefix: str = "") -> Iterator[tuple[str, float]]:
    if isinstance(figures, dict | list):
        for name, value in figures.items() if isinstance(figures, dict) else enumerate(figures):
            yield from _scalars(value, f"{prefix}/{name}".lstrip("/"))
    elif isinstance(figures, int | float):
        yield prefix, figures

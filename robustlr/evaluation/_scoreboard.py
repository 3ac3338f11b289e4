"""Where an evaluation stands: what became of each example, which runs come next, and how to save and resume that."""

import dataclasses
import io
import zipfile
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from robustlr.attacks import Diagnostics
from robustlr.runtime import entries, in_bucket, local_copy
from robustlr.store import check_version, write_whole

FORMAT_VERSION = 1
_CHECKS = [field.name for field in dataclasses.fields(Diagnostics)]


@dataclasses.dataclass
class Scoreboard:
    """A few numbers for each example, beside the points themselves.

    Attributes:
        adversarial: The clean inputs, with a misclassified point in place of each that was broken.
        stage: How many stages are finished, the clean pass included.
        survived: How many of those each example passed, and one more while it holds out in the current stage.
        next_run: Each example's next run in the current stage.
        carried: The points of the examples that are between two runs of a chained attack. A batch at most.
        unsaved: The examples whose points have changed since the last save.
    """

    adversarial: np.ndarray
    stage: int
    survived: np.ndarray
    next_run: np.ndarray
    nonfinite: np.ndarray
    perturbation: np.ndarray
    checks: dict[str, Any]
    carried: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    unsaved: set[int] = dataclasses.field(default_factory=set)

    stored: ClassVar[tuple[str, ...]] = "survived", "next_run", "nonfinite", "perturbation"

    @classmethod
    def new(cls, x: np.ndarray) -> Self:
        adversarial = np.array(x, np.promote_types(x.dtype, np.float32))
        survived, next_run, nonfinite = np.zeros((3, len(x)), np.int32)
        checks = {name: np.zeros(len(x), bool) for name in _CHECKS}
        return cls(adversarial, 0, survived, next_run, nonfinite, np.zeros(len(x), np.float32), checks)

    @property
    def standing(self) -> np.ndarray:
        return self.survived > self.stage

    @property
    def moved(self) -> np.ndarray:
        """The examples that have a point of their own."""
        return (self.survived > 0) & ~self.standing

    @property
    def accuracy(self) -> float:
        return float(self.standing.mean())

    def start(self, index: np.ndarray, correct: np.ndarray) -> None:
        """Enters the clean pass."""
        self.survived[index] = correct

    def verdicts(self, key: Any) -> dict[str, np.ndarray]:
        """Those of an `EnsembleResult`."""
        return {"robust": self.standing, "survived": np.minimum(self.survived, self.stage)}

    def next_stage(self) -> None:
        self.survived += self.standing
        self.stage += 1
        self.next_run[:] = 0

    def next_batch(self, size: int, runs: int, chained: bool) -> tuple[np.ndarray, np.ndarray]:
        """Up to `size` pairs of an example and a run; none once the stage is finished.

        Independent runs go to every example before any gets another, since the first break the most. Spare
        places take later runs. Chained runs go first to the examples that have begun, so few are ever under way.
        """
        waiting = np.flatnonzero(self.standing & (self.next_run < runs))
        waiting = waiting[np.argsort(self.next_run[waiting] * (-1 if chained else 1), kind="stable")[:size]]
        run = self.next_run[waiting] + np.arange(1 if chained else runs, dtype=np.int32)[:, None]
        return np.broadcast_to(waiting, run.shape)[run < runs][:size], run[run < runs][:size]

    def record(self, index: int, point: np.ndarray, broken: bool, length: float, nonfinite: int, carry: bool) -> None:
        """Enters an example's next run, unless an earlier one has broken it."""
        if self.survived[index] <= self.stage:
            return
        self.next_run[index] += 1
        self.nonfinite[index] += nonfinite
        self.carried.pop(index, None)
        if broken:
            self.adversarial[index], self.perturbation[index], self.survived[index] = point, length, self.stage
            self.unsaved.add(index)
        elif carry:
            self.carried[index] = point.copy()


@dataclasses.dataclass(frozen=True)
class Record:
    """A scoreboard on disk. Broken examples' points are written before the small file that refers to them.

    Attributes:
        digest: Of everything that decides the result, but for the model's code.
        logits, gradients: Those of a few inputs, which stand in for that code.
        platform: Where they were computed, and at which precision.
        keeps_points: Without it nothing like an input is written, and a chained attack that was under way for an
            example starts again.
    """

    folder: Path
    digest: str
    logits: np.ndarray
    gradients: np.ndarray
    platform: str
    keeps_points: bool

    def save(self, board: Scoreboard) -> None:
        if board.unsaved and self.keeps_points:
            self._write_points(board)
        arrays: dict[str, Any] = {name: getattr(board, name) for name in ("stage", *board.stored)} | board.checks
        carried = board.carried if self.keeps_points else {}
        arrays["next_run"] = board.next_run.copy()
        arrays["next_run"][list(board.carried.keys() - carried.keys())] = 0
        arrays |= {"carried_index": list(carried), "carried": list(carried.values())}
        arrays |= {name: getattr(self, name) for name in ("digest", "logits", "gradients", "platform")}
        buffer = io.BytesIO()
        np.savez(buffer, format_version=FORMAT_VERSION, **arrays)
        write_whole(self.folder / "progress.npz", buffer.getvalue())
        board.unsaved.clear()

    def restore(self, board: Scoreboard) -> None:
        """Brings a new scoreboard to where the saved one stood, if there is one."""
        if not (path := self.folder / "progress.npz").exists():
            if any(not entry.name.startswith(".") for entry in entries(self.folder)):
                raise ValueError(f"{str(self.folder)!r} holds files that are not an evaluation. Choose a new folder.")
            return
        try:
            with np.load(io.BytesIO(path.read_bytes())) as file:
                saved = dict(file)
            version = saved["format_version"]
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile):
            raise self._damaged(path) from None
        check_version(version, FORMAT_VERSION, path)
        if saved["digest"] == self.digest and not saved.keys() >= set(board.stored):
            return  # It judged a random model by single draws, so there is nothing to go on from.
        if saved["digest"] != self.digest or not self._same_model(saved):
            raise ValueError(
                f"{str(self.folder)!r} holds an evaluation with another model, key, data or options. "
                "Repeat that call to resume it, or remove the folder to start again."
            )
        board.stage, board.checks = int(saved["stage"]), {name: saved[name] for name in _CHECKS}
        for name in board.stored:
            setattr(board, name, saved[name])
        board.carried = dict(zip(saved["carried_index"].tolist(), saved["carried"], strict=True))
        if self.keeps_points and board.moved.any():
            self._read_points(board)

    def _write_points(self, board: Scoreboard) -> None:
        like, path = board.adversarial, self.folder / "points.npy"
        if in_bucket(path):  # An object cannot be changed in place.
            np.save(buffer := io.BytesIO(), like)
            write_whole(path, buffer.getvalue())
            return
        # A file that is still empty, or has only half a header, holds no example that was saved.
        mode = "r+" if np.count_nonzero(board.moved) > len(board.unsaved) else "w+"
        points = np.lib.format.open_memmap(path, mode, like.dtype, like.shape)
        for index in board.unsaved:
            points[index] = like[index]
        points.flush()

    def _read_points(self, board: Scoreboard) -> None:
        path = self.folder / "points.npy"
        try:
            with local_copy(path) as copy:
                points = np.load(copy, mmap_mode="r")
                for index in np.flatnonzero(board.moved):
                    board.adversarial[index] = points[index]
        except (ValueError, IndexError, EOFError, FileNotFoundError):
            raise self._damaged(path) from None

    def _same_model(self, saved: dict[str, np.ndarray]) -> bool:
        """Within what rounding explains. It flips a few ReLUs, and so moves gradients more than logits."""
        slack = 1e-3 if saved["platform"] == self.platform else 0.03
        if saved["logits"].shape != self.logits.shape:
            return False
        winner = np.nan_to_num(np.abs(self.logits.max(-1, keepdims=True)))
        same_logits = np.allclose(saved["logits"], self.logits, slack, slack * (1e-3 + winner), equal_nan=True)
        change, size = (np.abs(v).sum() for v in (saved["gradients"] - self.gradients, self.gradients))
        return bool(same_logits and change <= 10 * slack * size)

    def _damaged(self, path: Path) -> ValueError:
        return ValueError(f"{str(path)!r} is missing or damaged. Remove {str(self.folder)!r} to evaluate again.")

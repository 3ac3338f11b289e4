"""Measures the most time that one row or person can add to an answer."""

import dataclasses
import statistics
import time
from collections import deque
from collections.abc import Hashable, Mapping

import jax
import numpy as np

from robustlr import privacy
from robustlr.flower._portions import portions
from robustlr.flower._wire import Request
from robustlr.simulation import Clients, Job, Setup

_MARGIN = 1.25  # A rehearsal's time varies by about 15% on an idle CPU.
_TRIALS = 3  # Their median counts, so that one pause of the machine does not hold an answer for hours.
_COPIES = 8  # A step's fixed time is counted too. Where it is a large part, so many copies share it.


class Rehearsal:
    """Trains on as many blank microbatches of each width as one row or person can add.

    The wait is many times this measurement, so neither a private row nor their number may have a part in it.
    """

    def __init__(self, setup: Setup, microbatch: int | Mapping[int, int]) -> None:
        train = setup.arrays["train"]
        widths = list(microbatch) if isinstance(microbatch, Mapping) else None
        sizes = np.array(list(microbatch.values()) if isinstance(microbatch, Mapping) else [microbatch])
        counts = np.array(portions(widths) if "person" in train else 1)
        added = -(-counts // sizes) * sizes
        rows = np.arange(_COPIES * added.sum())
        blank = {name: np.ones((len(rows), *x.shape[1:]), x.dtype) for name, x in train.items()}
        self._cases = [case.reshape(_COPIES, -1) for case in np.split(rows, _COPIES * np.cumsum(added)[:-1])]
        for case, width in zip(self._cases, widths or (), strict=False):
            blank["mask"][case, ..., width:] = 0
        self._client = Clients(dataclasses.replace(setup, arrays={"train": blank}), [rows], [1], [1.0], fill=False)
        self._slowest: dict[Hashable, tuple[np.ndarray, deque[float]]] = {}  # By compiled program.

    def most_added(self, request: Request) -> float:
        """In seconds, if every step draws them. Each call times the slowest case again, to follow the load."""
        if (program := jax.tree.structure((request.message, request.previous))) not in self._slowest:
            self._slowest[program] = self._find_slowest(request)
        case, times = self._slowest[program]
        times.append(self._seconds(request, case))
        return _MARGIN * statistics.median(times) / len(case)

    def _find_slowest(self, request: Request) -> tuple[np.ndarray, deque[float]]:
        def trials(case: np.ndarray) -> tuple[np.ndarray, deque[float]]:
            return case, deque((self._seconds(request, case) for _ in range(_TRIALS)), _TRIALS)

        def seconds(trial: tuple[np.ndarray, deque[float]]) -> float:
            return statistics.median(trial[1])

        self._seconds(request, self._cases[0][:0])  # It compiles.
        empty, one = (seconds(trials(self._cases[0][:copies])) for copies in (0, 1))
        return max((trials(case[: _COPIES if one < 2 * empty else 1]) for case in self._cases), key=seconds)

    def _seconds(self, request: Request, rows: np.ndarray) -> float:
        job, began = Job(0, privacy.secret_key(), 1.0, request.previous, rows.ravel()), time.perf_counter()
        self._client.run(request.message, 0.0, [job])
        return time.perf_counter() - began

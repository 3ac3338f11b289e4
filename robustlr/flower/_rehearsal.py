"""Measures the most time that one row or person can add to an answer."""

import dataclasses
import functools
import statistics
import time
from collections import deque
from collections.abc import Hashable, Sequence

import jax
import numpy as np

from robustlr import privacy
from robustlr.flower._portions import portions
from robustlr.flower._wire import Request
from robustlr.simulation import Clients, Job, Setup

_MARGIN = 1.25  # A rehearsal's time varies by about 15% on an idle CPU.
_TRIALS = 3  # Their median counts, so that one pause of the machine does not hold an answer for hours.


class Rehearsal:
    """Trains on one blank row or person of each width.

    The wait is many times this measurement, so neither a private row nor their number may have a part in it.
    """

    def __init__(self, setup: Setup, widths: Sequence[int] | None) -> None:
        train = setup.arrays["train"]
        counts = portions(widths) if "person" in train else [1] * len(widths or [None])
        blank = {name: np.ones((sum(counts), *x.shape[1:]), x.dtype) for name, x in train.items()}
        rows = np.arange(sum(counts))
        self._cases = np.split(rows, np.cumsum(counts)[:-1])
        for case, width in zip(self._cases, widths or (), strict=False):
            blank["mask"][case, ..., width:] = 0
        self._client = Clients(dataclasses.replace(setup, arrays={"train": blank}), [rows], [1], [1.0], fill=False)
        self._slowest: dict[Hashable, tuple[np.ndarray, deque[float]]] = {}  # By compiled program.

    def most_added(self, request: Request) -> float:
        """In seconds, if every step draws them. Each call times the slowest case again, to follow the load."""
        timed = functools.partial(self._seconds, request)
        if (program := jax.tree.structure((request.message, request.previous))) not in self._slowest:
            timed(self._cases[0])  # It compiles.
            trials = [(case, deque(map(timed, _TRIALS * [case]), _TRIALS)) for case in self._cases]
            self._slowest[program] = max(trials, key=lambda trial: statistics.median(trial[1]))
        case, times = self._slowest[program]
        times.append(timed(case))
        return _MARGIN * statistics.median(times)

    def _seconds(self, request: Request, rows: np.ndarray) -> float:
        job, began = Job(0, privacy.secret_key(), 1.0, request.previous, rows), time.perf_counter()
        self._client.run(request.message, 0.0, [job])
        return time.perf_counter() - began

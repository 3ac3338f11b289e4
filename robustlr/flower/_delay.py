"""Noise on the time of a site's answer, which would otherwise tell how many rows were drawn, and how long they are.

A step gives away a clipped sum and a time, and one row or person can move each only so far. With Gaussian noise of a
and b times those bounds, the two are one Gaussian mechanism whose multiplier m has 1 / m² = 1 / a² + 1 / b². So the
ledger's account covers both. An answer shows only the sum of its steps' times.

An answer cannot leave before it is ready, so the noise is shifted until it is almost never negative. If it ever is
with the chance p, delta grows by at most (1 + exp(epsilon)) p. The shares below leave the room for that.
"""

import functools
import math
import secrets
import statistics
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence

import numpy as np
from scipy.special import ndtri_exp

from robustlr.privacy import Ledger

UPDATE_NOISE, TIME_NOISE = 1.06, 3.2  # Over the account's multiplier. Together they are 0.6% more than it.
_SHARE_OF_DELTA = 1e-3
_TRIALS = 3  # Their median counts, so that one pause of the machine does not hold an answer for hours.

Rehearsal = Callable[[int | None], object]


class Stopwatch:
    """Times rehearsals, whose work no row decides."""

    def __init__(self, widths: Sequence[int | None]) -> None:
        self._widths = widths
        self._slowest: dict[Hashable, tuple[int | None, deque[float]]] = {}

    def slowest(self, program: Hashable, rehearse: Rehearsal) -> float:
        """The seconds at the slowest width. Each call times that one again, to follow the machine's load."""
        timed = functools.partial(_seconds, rehearse)
        if program not in self._slowest:
            rehearse(self._widths[0])  # It compiles.
            trials = {width: deque(map(timed, _TRIALS * [width]), _TRIALS) for width in self._widths}
            self._slowest[program] = max(trials.items(), key=lambda entry: statistics.median(entry[1]))
        width, times = self._slowest[program]
        times.append(timed(width))
        return statistics.median(times)


def delay(ledger: Ledger, steps: int, bound: float) -> float:
    """The seconds to hold an answer of so many `steps`, if one row or person adds at most `bound` to each."""
    (account,) = ledger.accounts
    log_chance = math.log(_SHARE_OF_DELTA * ledger.delta / account.limit) - np.logaddexp(0, ledger.epsilon)
    deviation = TIME_NOISE * account.noise_multiplier * bound * math.sqrt(steps)
    return deviation * max(secrets.SystemRandom().normalvariate(-float(ndtri_exp(log_chance)), 1), 0)


def _seconds(rehearse: Rehearsal, width: int | None) -> float:
    began = time.perf_counter()
    rehearse(width)
    return time.perf_counter() - began

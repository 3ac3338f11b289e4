"""Noise on the time of a site's answer, which would otherwise tell how many rows were drawn, and how long they are.

A step gives away a clipped sum and a time, and one row or person can move each only so far. With Gaussian noise of a
and b times those bounds, the two are one Gaussian mechanism whose multiplier m has 1 / m² = 1 / a² + 1 / b². So the
ledger's account covers both. An answer shows only the sum of its steps' times.

An answer cannot leave before it is ready, so the noise is shifted until it is almost never negative. If it ever is
with the chance p, delta grows by at most (1 + exp(epsilon)) p. The shares below leave the room for that.
The wait has no upper limit: a training that ran past one would show without any noise.
"""

import math
import secrets
from statistics import NormalDist

import numpy as np
from scipy.special import ndtri_exp

from robustlr.privacy import Ledger

UPDATE_NOISE, TIME_NOISE = 1.06, 3.2  # Over the account's multiplier. Together they are 0.6% more than it.
_SHARE_OF_DELTA = 1e-3


def delays(ledger: Ledger, steps: int, most_added: float) -> NormalDist:
    """The seconds to hold an answer of so many `steps`, if one row or person adds to each at most `most_added`."""
    (account,) = ledger.accounts
    log_chance = math.log(_SHARE_OF_DELTA * ledger.delta / account.limit) - np.logaddexp(0, ledger.epsilon)
    deviation = TIME_NOISE * account.noise_multiplier * most_added * math.sqrt(steps)
    return NormalDist(-float(ndtri_exp(log_chance)) * deviation, deviation)


def secret_draw(seconds: NormalDist) -> float:
    return max(secrets.SystemRandom().normalvariate(seconds.mean, seconds.stdev), 0)

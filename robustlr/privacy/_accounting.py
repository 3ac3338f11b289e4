"""The epsilon of Poisson-subsampled Gaussian steps, by dp-accounting. These functions take no traced values."""

import functools
import math

from robustlr._checks import check_choice, check_integer, check_number

ACCOUNTANTS = "pld", "rdp"

_LEAST_NOISE, _MOST_NOISE = 0.1, 1000.0
_TOLERANCE = 1e-3  # The relative precision of the search for a noise multiplier.
_LEAST_DELTA = 1e-12  # The accountant cuts off its distribution's tails at 1e-15, so delta must be well above that.


def epsilon(*, noise_multiplier: float, delta: float, sample_rate: float, steps: int, accountant: str = "pld") -> float:
    """An upper bound on what `steps` calls of `gradient` spend, for adding or removing one row. Not under `jit`.

    Args:
        noise_multiplier: The noise's standard deviation over the clip norm. With 0, epsilon is infinite.
        delta: The guarantee's other parameter. Keep it well below 1 / rows.
        sample_rate: The probability that a step includes a row.
        steps: How many gradients are computed.
        accountant: `"pld"`, the privacy loss distribution, which is nearly tight; or the looser and faster `"rdp"`.

    Examples:
        >>> round(robustlr.privacy.epsilon(noise_multiplier=1.0, delta=1e-5, sample_rate=1.0, steps=1), 1)
        4.4
    """
    check_number("noise_multiplier", noise_multiplier)
    _check(delta, sample_rate, steps, accountant)
    return _epsilon(float(noise_multiplier), float(delta), float(sample_rate), int(steps), accountant)


def noise_multiplier(*, epsilon: float, delta: float, sample_rate: float, steps: int, accountant: str = "pld") -> float:
    """The least noise multiplier at which `privacy.epsilon` is at most `epsilon`. It does not run under `jit`.

    Args:
        epsilon: The privacy budget.
        delta: The guarantee's other parameter. Keep it well below 1 / rows.
        sample_rate: The probability that a step includes a row.
        steps: How many gradients are computed.
        accountant: As in `privacy.epsilon`.

    Returns:
        A multiplier for `gradient`. It is within 0.2% of the least, and never below 0.1.

    Raises:
        ValueError: If no multiplier up to 1,000 is enough.

    Examples:
        >>> round(robustlr.privacy.noise_multiplier(epsilon=1.0, delta=1e-5, sample_rate=1.0, steps=1), 1)
        3.7
    """
    check_number("epsilon", epsilon, positive=True)
    _check(delta, sample_rate, steps, accountant)
    return _noise_multiplier(float(epsilon), float(delta), float(sample_rate), int(steps), accountant)


def _check(delta: float, sample_rate: float, steps: int, accountant: str) -> None:
    check_number("delta", delta, low=_LEAST_DELTA, below=1)
    check_rate(sample_rate)
    check_integer("steps", steps, low=0)
    check_choice("accountant", accountant, ACCOUNTANTS)


def check_rate(sample_rate: float) -> None:
    check_number("sample_rate", sample_rate, positive=True, below=1 + 1e-12)


@functools.lru_cache(maxsize=4096)
def _epsilon(sigma: float, delta: float, rate: float, steps: int, accountant: str) -> float:
    if not steps or not sigma:
        return math.inf if steps else 0.0
    import dp_accounting as dp  # It loads SciPy, which `import robustlr` does not.

    step = dp.GaussianDpEvent(sigma)
    event = dp.SelfComposedDpEvent(dp.PoissonSampledDpEvent(rate, step) if rate < 1 else step, steps)
    if accountant == "rdp":
        return float(dp.rdp.RdpAccountant().compose(event).get_epsilon(delta))
    # A quick bound sets the grid, so that small budgets stay tight and large ones fit in memory.
    rough = dp.rdp.RdpAccountant([*range(2, 33), 64, 128, 256, 512]).compose(event).get_epsilon(delta)
    grid = max(rough, 0.02) / 4000
    return float(min(rough, dp.pld.PLDAccountant(value_discretization_interval=grid).compose(event).get_epsilon(delta)))


@functools.lru_cache(maxsize=1024)
def _noise_multiplier(target: float, delta: float, rate: float, steps: int, accountant: str) -> float:
    from scipy.optimize import brentq

    def excess(sigma: float) -> float:
        return math.log(max(_epsilon(sigma, delta, rate, steps, accountant), 1e-9 * target) / target)

    if not steps:
        return _LEAST_NOISE
    low = high = 1.0
    while excess(high) > 0:
        if high == _MOST_NOISE:
            raise ValueError(
                f"epsilon {target:g} cannot be met over {steps:,} steps at the sample rate {rate:.3g} and delta "
                f"{delta:g}, even with noise of {_MOST_NOISE:g} clip norms. Raise epsilon, or take fewer steps."
            )
        low, high = high, min(2 * high, _MOST_NOISE)
    while excess(low) <= 0:
        if low == _LEAST_NOISE:
            return low
        low, high = max(low / 1.5, _LEAST_NOISE), low
    sigma = brentq(excess, low, high, rtol=_TOLERANCE / 2) * (1 + _TOLERANCE)
    while excess(sigma) > 0:  # Only a value that has been checked is returned.
        sigma *= 1 + _TOLERANCE
    return float(sigma)

import math

import pytest
from scipy.stats import norm

from robustlr import privacy

# The rate, the steps and epsilon, with the multipliers of Opacus 1.6's RDP and PRV accountants at delta 1e-5.
TABLE = [
    (0.002, 500, 6, 0.4770, 0.4427),
    (0.002, 1000, 6, 0.4947, 0.4619),
    (0.01, 500, 6, 0.6299, 0.5939),
    (0.01, 500, 3, 0.7983, 0.7440),
    (0.01, 1000, 6, 0.6766, 0.6430),
    (0.01, 1000, 1, 1.5234, 1.4258),
    (0.1, 500, 6, 2.0093, 1.8945),
    (1, 100, 6, 8.1445, 7.6562),
]


@pytest.mark.parametrize(("rate", "steps", "epsilon", "rdp", "pld"), TABLE)
def test_noise_multipliers_match_opacus_and_never_overspend(rate, steps, epsilon, rdp, pld):
    for accountant, expected in (("rdp", rdp), ("pld", pld)):
        terms = {"delta": 1e-5, "sample_rate": rate, "steps": steps, "accountant": accountant}
        sigma = privacy.noise_multiplier(epsilon=epsilon, **terms)
        assert sigma == pytest.approx(expected, rel=0.01)
        assert 0.99 * epsilon < privacy.epsilon(noise_multiplier=sigma, **terms) <= epsilon


@pytest.mark.parametrize(("sigma", "steps"), [(0.7, 1), (8, 100), (300, 10)])
def test_without_sampling_it_is_the_gaussian_mechanisms_closed_form(sigma, steps):
    eps, mu = privacy.epsilon(noise_multiplier=sigma, delta=1e-5, sample_rate=1, steps=steps), steps**0.5 / sigma
    assert 0.99e-5 < norm.cdf(mu / 2 - eps / mu) - math.exp(eps) * norm.cdf(-mu / 2 - eps / mu) <= 1e-5


def test_the_ends_of_the_range():
    terms = {"delta": 1e-5, "sample_rate": 0.01}
    assert privacy.epsilon(noise_multiplier=1, steps=1000, **terms) == pytest.approx(1.829, rel=0.002)
    assert privacy.epsilon(noise_multiplier=0, steps=1, **terms) == math.inf
    assert privacy.epsilon(noise_multiplier=0, steps=0, **terms) == 0
    with pytest.raises(ValueError, match="cannot be met"):
        privacy.noise_multiplier(epsilon=0.001, delta=1e-5, sample_rate=1, steps=1000)
    with pytest.raises(ValueError, match="delta must be"):
        privacy.noise_multiplier(epsilon=1, delta=0, sample_rate=1, steps=1)


def test_the_ledger_grows_only_for_those_who_take_part_and_stops_at_the_budget():
    ledger = privacy.Ledger.plan(epsilon=2, delta=1e-5, sample_rates=[0.1, 1, 1], limits=[20, 10, 0])
    half = ledger.charge([0], 10)
    full = half.charge([0, 1], 10)
    assert ledger.spent() == [0, 0, 0] and 1 < half.spent()[0] < 1.9 and half.spent()[1:] == [0, 0]
    assert all(1.98 < spent <= 2 for spent in full.spent()[:2])
    for client in range(3):
        with pytest.raises(ValueError, match=f"Client {client} would take"):
            full.charge([client], 1)

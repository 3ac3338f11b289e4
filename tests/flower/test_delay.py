"""The time of an answer is within the site's guarantee. No test here reads a real clock."""

import dataclasses
import random
import types

import dp_accounting
import jax
import numpy as np
import pytest
from scipy.stats import norm

pytest.importorskip("flwr")

from robustlr import privacy
from robustlr.flower import _delay, _site
from robustlr.privacy import _gradient
from tests.flower import parties
from tests.flower.runs import invited
from tests.text import write_rows

pytestmark = pytest.mark.slow


@dataclasses.dataclass
class Clock:
    now: float = 0.0

    def sleep(self, seconds):
        self.now += seconds

    def monotonic(self):
        return self.now

    perf_counter = monotonic


@pytest.fixture
def clock(monkeypatch):
    clock, rng = Clock(), random.Random(0)
    for module in (_site, _delay):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(_delay, "secrets", types.SimpleNamespace(SystemRandom=lambda: rng))
    return clock


@pytest.mark.parametrize(
    ("epsilon", "delta", "rate", "limit"), [(6, 1e-5, 0.006, 500), (0.3, 1e-3, 1.0, 5), (20, 1e-9, 0.2, 100)]
)
def test_the_update_and_the_time_together_keep_the_guarantee(clock, epsilon, delta, rate, limit):
    ledger = privacy.Ledger.plan(epsilon=epsilon, delta=delta, accountant="pld", sample_rates=[rate], limits=[limit])
    steps, bound = 5, 0.3
    waits = np.array([_delay.delay(ledger, steps, bound) for _ in range(200_000)])
    on_time, on_update = waits.std() / np.sqrt(steps) / bound, _delay.UPDATE_NOISE * ledger.accounts[0].noise_multiplier
    step = dp_accounting.PoissonSampledDpEvent(
        rate, dp_accounting.GaussianDpEvent((on_time**-2 + on_update**-2) ** -0.5)
    )
    unshifted = dp_accounting.pld.PLDAccountant().compose(step, limit).get_delta(epsilon)
    ever_negative = limit * norm.cdf(-waits.mean() / waits.std())
    assert delta / 2 < unshifted + (1 + np.exp(epsilon)) * ever_negative <= delta


def test_the_stopwatch_follows_the_load_but_not_a_compilation_or_a_pause(clock):
    watch, pauses = _delay.Stopwatch([128, 50, 12]), [60, 60]

    def slowest(program, load):
        def rehearse(width):
            clock.sleep(load * {128: 1, 50: 2, 12: 1.5}[width] + (pauses.pop() if pauses else 0))

        return watch.slowest(program, rehearse)

    assert slowest("B", 1) == 2
    pauses.append(3600)
    assert [slowest("B", load) for load in (1, 1, 1, 3, 3)] == [2, 2, 2, 2, 6]
    pauses.append(60)
    assert slowest("A", 5) == 10


@pytest.mark.parametrize(("unit", "count"), [({}, 1), ({"person_column": "who"}, 300)])
def test_the_noise_on_the_time_is_sized_for_the_slowest_row_or_person(tmp_path, monkeypatch, clock, unit, count):
    """The clock moves by a microbatch's tokens. Every row is drawn, so only the noise varies."""
    add = _gradient.add_clipped

    def timed(clip, loss, params, part, sums):
        jax.debug.callback(lambda _: clock.sleep(part.examples["ids"].size), part.real, ordered=True)
        return add(clip, loss, params, part, sums)

    def answer_times(name, rows, answers=3):
        (ledger := tmp_path / f"{name}-ledger").mkdir()
        site, times = run.site(data=write_rows(tmp_path / name, train=rows), ledger=ledger, microbatch=2, **unit), []
        for index in range(answers):
            began = clock.now
            assert site.train(run.request(site, index)).update
            times.append(clock.now - began)
        return np.array(times[1:]), site.standing.ledger.accounts[0].noise_multiplier

    monkeypatch.setattr(_gradient, "add_clipped", timed)
    terms = {"rounds": 100, "local_steps": 2, "batch_size": 1000, "max_tokens": 20}
    run = invited(tmp_path, parties.texts(tmp_path) | terms)
    short = [{"text": "good", "label": "good", "who": f"p{n}"} for n in range(20)]
    hidden, multiplier = answer_times("short", short, 100)
    monkeypatch.setattr(_site, "delay", lambda *_: 0)
    without, _ = answer_times("without", short)
    added, _ = answer_times("with", short + count * [{"text": 30 * "good ", "label": "good", "who": "q"}])
    (gap,) = set(added - without)
    assert gap == 2 * 20 * (16 if unit else 2)
    assert hidden.std() / np.sqrt(2) == pytest.approx(_delay.TIME_NOISE * multiplier * 1.25 * gap / 2, rel=0.15)

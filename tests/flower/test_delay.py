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
from robustlr.federated import Message
from robustlr.flower import _delay, _portions, _rehearsal, _site, _wire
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
    for module in (_site, _rehearsal):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(_delay, "secrets", types.SimpleNamespace(SystemRandom=lambda: rng))
    return clock


@pytest.mark.parametrize(
    ("epsilon", "delta", "rate", "limit"), [(6, 1e-5, 0.006, 500), (0.3, 1e-3, 1.0, 5), (20, 1e-9, 0.2, 100)]
)
def test_the_update_and_the_time_together_keep_the_guarantee(clock, epsilon, delta, rate, limit):
    ledger = privacy.Ledger.plan(epsilon=epsilon, delta=delta, accountant="pld", sample_rates=[rate], limits=[limit])
    steps, bound = 5, 0.3
    seconds = _delay.delays(ledger, steps, bound)
    waits = np.array([_delay.secret_draw(seconds) for _ in range(200_000)])
    on_time, on_update = waits.std() / np.sqrt(steps) / bound, _delay.UPDATE_NOISE * ledger.accounts[0].noise_multiplier
    step = dp_accounting.PoissonSampledDpEvent(
        rate, dp_accounting.GaussianDpEvent((on_time**-2 + on_update**-2) ** -0.5)
    )
    unshifted = dp_accounting.pld.PLDAccountant().compose(step, limit).get_delta(epsilon)
    ever_negative = limit * norm.cdf(-waits.mean() / waits.std())
    assert delta / 2 < unshifted + (1 + np.exp(epsilon)) * ever_negative <= delta


@pytest.fixture
def by_tokens(clock, monkeypatch):
    """The clock moves by each microbatch's tokens, or its pictures."""
    add = _gradient.add_clipped

    def timed(clip, loss, params, part, sums):
        work = part.examples.get("ids", part.real).size
        jax.debug.callback(lambda _: clock.sleep(work), part.real, ordered=True)
        return add(clip, loss, params, part, sums)

    monkeypatch.setattr(_gradient, "add_clipped", timed)
    return clock


@pytest.mark.parametrize(("unit", "count", "tokens"), [({}, 1, 2 * 20), ({"person_column": "who"}, 300, 16 * 20)])
def test_the_noise_on_the_time_is_sized_for_the_slowest_row_or_person(
    tmp_path, monkeypatch, by_tokens, unit, count, tokens
):
    def answer_times(name, rows, answers=3):
        (ledger := tmp_path / f"{name}-ledger").mkdir()
        site, times = run.site(data=write_rows(tmp_path / name, train=rows), ledger=ledger, microbatch=2, **unit), []
        for index in range(answers):
            began = by_tokens.now
            assert site.train(run.request(site, index)).update
            times.append(by_tokens.now - began)
        return np.array(times[1:]), site.standing.ledger.accounts[0].noise_multiplier

    terms = {"rounds": 100, "local_steps": 2, "batch_size": 1000, "max_tokens": 20}  # Every row is in every batch.
    run = invited(tmp_path, parties.texts(tmp_path) | terms)
    short = [{"text": "good", "label": "good", "who": f"p{n}"} for n in range(20)]
    hidden, multiplier = answer_times("short", short, 100)
    assert hidden.std() / np.sqrt(2) == pytest.approx(_delay.TIME_NOISE * multiplier * 1.25 * tokens, rel=0.15)
    monkeypatch.setattr(_site, "secret_draw", lambda _: 0)
    added, _ = answer_times("with", short + count * [{"text": 30 * "good ", "label": "good", "who": "q"}])
    assert set(added - answer_times("without", short)[0]) == {2 * tokens}


def test_a_rehearsal_is_the_same_for_any_people_at_any_rate(tmp_path, by_tokens):
    run = invited(tmp_path, parties.pictures(tmp_path) | {"batch_size": 2})
    x, y = np.load(tmp_path / "south/train.npz").values()
    for people in (1, 130):
        np.savez(tmp_path / "people.npz", x=x, y=y, who=np.arange(130) % people)
        site = run.site(data=tmp_path / "people.npz", person_column="who", microbatch=3, ledger=tmp_path / "ledger")
        assert site._rehearsal.most_added(_wire.Request(0, run.plan.first, None)) == 1.25 * 2 * 18


def test_a_rehearsal_follows_the_load_but_not_a_compilation_or_a_pause(tmp_path, clock):
    run = invited(tmp_path, parties.texts(tmp_path) | {"max_tokens": 32})
    rehearsal, pauses = run.site(ledger=tmp_path / "ledger")._rehearsal, [60, 60]

    def seconds(phase, load, fixed=0):
        def train(message, rate, jobs):
            work = sum(
                np.isin(case, jobs[0].rows).mean() * 8 * slow
                for case, slow in zip(rehearsal._cases, (1, 2), strict=True)
            )
            clock.sleep(load * work + fixed + (pauses.pop() if pauses else 0))

        rehearsal._client.run = train
        return rehearsal.most_added(_wire.Request(0, Message({}, 0, phase), None)) / 1.25

    assert seconds(0, 1) == 2
    pauses.append(3600)
    assert [seconds(0, load) for load in (1, 1, 1, 3, 3)] == [2, 2, 2, 2, 6]
    pauses.append(60)
    assert seconds(1, 5) == 10
    assert seconds(2, 1, fixed=16) == 2 + 16 / 8


@pytest.mark.parametrize("seed", range(5))
def test_a_person_gives_a_bounded_portion_and_in_time_all_their_rows(seed):
    rng = np.random.default_rng(seed)
    people = rng.permutation(np.repeat(rng.choice(1000, 30, replace=False), rng.integers(1, 40, 30)))
    lengths = rng.integers(1, 2 + people % 128)
    portions = _portions.Portions(people, lengths, [128, 64, 32, 12])
    draws = [portions.draw() for _ in range(300)]
    assert set(np.concatenate(draws)) == set(range(len(people)))
    for person in set(people):
        own = lengths[people == person]
        wanted = min(len(own), 4 if own.max() > 64 else 8 if own.max() > 32 else 16)
        assert all(len(set(rows[people[rows] == person])) == np.sum(people[rows] == person) == wanted for rows in draws)

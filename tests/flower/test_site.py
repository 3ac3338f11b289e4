"""Whatever it is asked, a site spends no more than its budget, and sends nothing without noise."""

import dataclasses
import json
import os
import shutil

import numpy as np
import pytest

pytest.importorskip("flwr")

import safetensors.numpy
from flwr.app import ConfigRecord
from PIL import Image

from robustlr import flower, privacy
from robustlr._tree import named_leaves
from robustlr.federated import Message
from robustlr.flower import _wire
from robustlr.flower._invitation import Invitation
from robustlr.flower._plan import make_plan
from robustlr.flower._site import Site, opened
from robustlr.flower._site_rows import read_site_rows
from tests.flower import parties
from tests.flower.runs import invited
from tests.helpers import ROOT
from tests.text import checkpoint, reviews, write_rows

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def _run(tmp_path_factory):
    root = tmp_path_factory.mktemp("site")
    return invited(root, parties.texts(root) | {"local_steps": 1, "batch_size": 1000, "schedule": "constant"})


@pytest.fixture
def run(_run, tmp_path):
    (tmp_path / "ledger").mkdir()
    return dataclasses.replace(_run, ledger=tmp_path / "ledger")


def flat(update):
    return np.concatenate([update[path].ravel() for path in sorted(update)])


def test_no_request_and_no_restart_takes_a_site_past_its_budget(run):
    site = run.site()
    assert not (run.ledger / "ledger.json").exists()
    first = site.train(run.request(site))
    assert np.array_equal(flat(site.train(run.request(site, known=first.standing)).update), flat(first.update))
    assert run.stored()[0]["accounts"][0]["steps"] == 1

    site, greedy = run.site(), run.request(site)
    words = json.loads(greedy["robustlr"]["json"]) | {"noise_multiplier": 0, "clip": 1e9, "local_steps": 99}
    greedy["robustlr"] = ConfigRecord({"json": json.dumps(words), "noise_multiplier": 0})
    again = site.train(greedy)
    (account,) = site.standing.ledger.accounts
    assert account.steps == 2 and account.sample_rate == 1

    # Every row is in both batches, so the answers differ by the noise alone.
    config = run.plan.config
    deviation = np.sqrt(2) * config.learning_rate * config.clip * 1.06 * account.noise_multiplier / 45
    assert site._noise == 1.06 * account.noise_multiplier
    assert np.std(flat(again.update) - flat(first.update)) == pytest.approx(deviation, rel=0.2)

    replies = [site.train(run.request(site, index)) for index in (1, 2, 10**6)]
    assert [(reply.refusal, reply.update is None) for reply in replies] == [(None, False), *2 * [("budget", True)]]
    assert np.array_equal(flat(site.train(run.request(site, 1, site.standing)).update), flat(replies[0].update))
    site = run.site()
    assert site.train(run.request(site)).refusal == "budget"
    terms = {"noise_multiplier": account.noise_multiplier, "delta": 1e-5, "sample_rate": 1, "accountant": "rdp"}
    assert 1.99 < privacy.epsilon(steps=run.stored()[0]["accounts"][0]["steps"], **terms) <= 2


def test_a_site_whose_ledger_has_gone_back_spends_nothing(run):
    site = run.site()
    assert site.train(run.request(site, known=site.standing.charged(1))) == (site.standing, None, "ledger")
    assert site.introduce(_wire.greet(site.run, site.standing.charged(1))).refusal == "ledger"
    assert not list(run.ledger.iterdir())


def test_a_site_stops_paying_for_answers_that_come_too_late(run):
    site = run.site()
    assert [site.introduce(_wire.greet(site.run, site.standing, n)).refusal for n in (0, 2, 3)] == [None, None, "slow"]


def test_the_coordinators_training_rows_decide_nothing(tmp_path):
    def plan(name, side):
        for part, size in (("train", side), ("test", 12)):
            for number in range(8 if part == "train" else 2):
                (folder := tmp_path / name / part / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
                Image.new("RGB", (size, size), (number, 0, 0)).save(folder / f"{number}.png")
        return make_plan(flower.CoordinateConfig(sites="north", data=tmp_path / name, model="convnet"))

    small, large = plan("small", 8), plan("large", 24)
    assert small.facts == large.facts and small.digest == large.digest and "the 2 rows of test" in small.public
    options = parties.texts(tmp_path)
    write_rows(tmp_path / "odd", train=reviews(9), blood_test_results=reviews(9))
    with pytest.raises(ValueError, match="only suggests.*--data 'blood_test"):
        make_plan(parties.coordinator_config(tmp_path, options | {"data": tmp_path / "odd"}))


def test_the_ledger_is_written_before_any_training(run, monkeypatch):
    site = run.site()
    monkeypatch.setattr(site._client, "run", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        site.train(run.request(site))
    assert run.stored()[0]["accounts"][0]["steps"] == 1 and site.failure


def test_weights_that_overflow_on_padding_do_not_let_one_row_move_the_others(tmp_path):
    run = invited(tmp_path, parties.texts(tmp_path) | {"local_steps": 1, "batch_size": 1000, "max_tokens": 20})
    (path,) = (path for path in named_leaves(run.plan.params) if "position" in path)
    positions = np.array(named_leaves(run.plan.params)[path])
    positions[13:] = 3e38  # The widths are 12 and 20.
    invitation, updates = Invitation.read(run.config().invitation), []
    spying = dataclasses.replace(invitation, start=invitation.start | {path: positions})
    for words in (2, 16):
        rows = [{"text": count * "good ", "label": "good"} for count in (*50 * [2], words)]
        (ledger := tmp_path / f"ledger-{words}").mkdir()
        site = Site(run.config(data=write_rows(tmp_path / str(words), train=rows), ledger=ledger), spying, print)
        site._noise = 0.0
        with pytest.raises(ValueError, match="arrays that this method sends"):
            message = Message(run.plan.first.arrays | {path: positions}, 0)
            site.train(_wire.ask(site.run, _wire.Request(0, message, None)))
        assert not list(ledger.iterdir())
        updates.append(flat(site.train(run.request(site)).update))
    clips = np.linalg.norm(updates[0] - updates[1]) * 51 / run.plan.config.learning_rate / run.plan.config.clip
    assert clips == pytest.approx(1, abs=0.01)  # The long row counts as zero, and the others as before.


def test_choices_are_padded_to_the_public_rows_number(tmp_path):
    def rows(*counts):
        return [{"text": "a film", "choices": ["good", "very bad", "plot", "a"][:n], "label": 0} for n in counts]

    options = parties.texts(tmp_path)
    write_rows(tmp_path / "north", train=rows(2), test=rows(3, 2))
    run = dataclasses.replace(invited(tmp_path, options), ledger=tmp_path / "ledger")
    assert run.site(data=write_rows(tmp_path / "two", train=rows(2, 2))).setup.arrays["train"]["ids"].shape == (2, 3, 8)
    with pytest.raises(ValueError, match="A row has 4 choices"):
        run.site(data=write_rows(tmp_path / "four", train=rows(2, 4)))


def test_another_run_needs_the_owners_word_and_a_begun_one_keeps_its_terms(run, tmp_path):
    site = run.site()
    site._budget.charge(1)
    assert site.train(_wire.ask("another run", _wire.Request(0, run.plan.first, None))) == (None, None, "invitation")
    with pytest.raises(ValueError, match="have had epsilon 2.*--total-epsilon 4"):
        run.site({"seed": 0, "rounds": 4})
    with pytest.raises(ValueError, match="began the run with --epsilon 2"):
        run.site(epsilon=3, total_epsilon=9)
    people = write_rows(tmp_path / "people", train=[row | {"who": f"p{n}"} for n, row in enumerate(reviews(9))])
    with pytest.raises(ValueError, match="do not add up"):
        run.site({"rounds": 4}, total_epsilon=4, data=people, person_column="who")
    run.site({"rounds": 4}, total_epsilon=4)._budget.charge(1)
    assert [ledger["accounts"][0]["limit"] for ledger in run.stored()] == [3, 4]
    more = write_rows(tmp_path / "more", train=reviews(46, seed=1))
    assert run.site(data=more).standing == site.standing

    with opened(run.config(), Invitation.read(run.config().invitation), print):
        assert parties.in_thread(opened(run.config(), None, print).__enter__).exception().args[0].startswith("Another")
    (run.ledger / "ledger.json").write_text('{"format_version": 1, "runs": {"x": {}}}')
    with pytest.raises(ValueError, match="is damaged"):
        run.site()


@pytest.mark.parametrize("clip", [0, 1e-30])
def test_a_clip_that_would_not_bound_a_row_is_refused(run, clip):
    with pytest.raises(ValueError, match="--clip to be from"):
        run.site({"clip": clip})


def test_a_site_that_disagrees_is_told_before_it_spends(run, tmp_path):
    def copy(name):
        return shutil.copytree(run.root / "bert", tmp_path / name)

    weights = safetensors.numpy.load_file(file := copy("tuned") / "model.safetensors")
    weights["bert.encoder.layer.0.output.dense.weight"][3, 5] += 0.01
    safetensors.numpy.save_file(weights, file, {"format": "pt"})
    words = copy("words") / "tokenizer.json"
    words.write_text(words.read_text().replace("film", "movie"))
    third = write_rows(tmp_path / "third", train=[*reviews(9), {"text": "a film", "label": "neutral"}])
    for changes, complaint in [
        ({"model": tmp_path / "tuned"}, "other weights than the coordinator's, at .*down"),
        ({"model": tmp_path / "words"}, "another tokenizer.json"),
        ({"model": checkpoint(tmp_path / "relu", hidden_act="relu")}, "another config.json"),
        ({"model": None}, "a function or a folder. Name your own copy"),
        ({"data": third}, "classes are 'bad', 'good', and --data also has 'neutral'"),
        ({"text": ["text", "label"]}, "--text needs a column for each"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            run.site(**changes)
    assert not list(run.ledger.iterdir())

    one_class = [{"review": row["text"], "stars": "Good"} for row in reviews(7)]
    renamed = {"data": write_rows(tmp_path / "own", train=one_class), "text": "review", "label": "stars"}
    assert run.site(model=copy("same"), **renamed).setup.arrays["train"]["y"].tolist() == 7 * [1]


def test_pictures_of_another_shape_or_scale_are_refused(tmp_path):
    run = dataclasses.replace(invited(tmp_path, parties.pictures(tmp_path)), ledger=tmp_path / "ledger")
    x, y = np.load(tmp_path / "south/train.npz").values()
    for odd in (x[:, :6], x * 16, x - 0.5):
        np.savez(tmp_path / "odd.npz", x=odd, y=y)
        with pytest.raises(ValueError, match=r"have the shape \(8, 8, 1\), in \[0, 1\]"):
            run.site(data=tmp_path / "odd.npz")
    (table := tmp_path / "features.csv").write_text(
        "a,b,label\n" + "".join(f"{n % 7},{n % 5},{n % 2}\n" for n in range(40))
    )
    with pytest.raises(ValueError, match="table of features"):
        read_site_rows(run.config(data=table), run.plan.facts | {"preprocessing": None}, 0)


def test_one_person_with_many_rows_moves_an_update_by_one_clip_and_stays_uncounted(run, tmp_path):
    def update(name, rows):
        (run.ledger / "ledger.json").unlink(missing_ok=True)
        site = run.site(data=write_rows(tmp_path / name, train=rows), person_column="who")
        site._noise, work = 0.0, site._client.run
        site._client.run = lambda message, rate, jobs: read.append(len(jobs[0].rows)) or work(message, rate, jobs)
        return site.train(run.request(site))

    people, read = [row | {"who": f"p{n % 10}"} for n, row in enumerate(reviews(30))], []
    few = update("few", [*people, {"text": "good", "label": "good", "who": "q"}])
    many = update("many", people + 1000 * [{"text": "very good film", "label": "bad", "who": "q"}])
    assert few.standing == many.standing and (few.standing.unit, few.standing.size) == ("person", 11)
    clips = np.linalg.norm(flat(few.update) - flat(many.update)) * 11 / run.plan.config.learning_rate
    assert 0.5 < clips / run.plan.config.clip <= 2.0001  # One person has gone, and another has come.
    assert read == [31, 30 + 16]


def test_each_answer_draws_a_persons_rows_afresh(run, tmp_path):
    rows, read = [row | {"who": f"p{n % 10}"} for n, row in enumerate(reviews(400))], []
    site = run.site(data=write_rows(tmp_path / "rows", train=rows), person_column="who")
    site._rehearsal, site._client.run = None, lambda message, rate, jobs: read.append(set(jobs[0].rows)) or [({}, None)]
    for index in range(2):
        site.train(run.request(site, index))
    assert len(read[0]) == len(read[1]) == 160 < len(read[0] | read[1])


def test_an_invitation_is_small_secret_and_checked(run, tmp_path):
    path = run.root / "run-invitations/south.invitation"
    assert os.stat(path).st_mode & 0o077 == 0
    assert {name.rpartition("/")[2] for name in Invitation.read(str(path)).start} == {"A", "B"}
    (cut := tmp_path / "cut").write_bytes(path.read_bytes()[:-9])
    (later := tmp_path / "later").write_bytes(
        path.read_bytes().replace(b'format_version\\": 1', b'format_version\\": 2')
    )
    for odd, complaint in [(cut, "is damaged"), (later, "format"), (tmp_path, "not a file"), (path, "has no address")]:
        with pytest.raises(ValueError, match=complaint):
            flower.site(run.config(invitation=odd))


def test_a_stored_invitation_and_ledger_go_on_where_they_were(tmp_path):
    stored, options = shutil.copytree(ROOT / "tests/stored/site-1", tmp_path / "stored"), parties.pictures(tmp_path)
    own = {"epsilon": 2, "ledger": stored, "invitation": stored / "south.invitation"}
    config = parties.site_config(tmp_path, "south", options, **own)
    site = Site(config, Invitation.read(config.invitation), print)
    assert (site.standing.size, site.standing.left(), site.setup.config.method) == (130, 4, "fedsvd")

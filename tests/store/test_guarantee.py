"""What a run with --epsilon promises, for `federate` and `train` alike."""

import json
import shutil

import numpy as np
import pytest
from scipy import special, stats

from robustlr import training
from robustlr.data import Dataset, Split
from robustlr.privacy import _gradient
from robustlr.runtime._progress import Progress
from robustlr.simulation._rows import read_rows
from robustlr.store import checkpoints
from robustlr.store._folder import RunFolder
from robustlr.training._defaults import with_defaults
from tests.helpers import load_data

SECRET, LINEAR = "not a secret at all", "tests.training.user_models:linear"
CANARIES, GUESSES = 600, 200
PLANTED = np.random.default_rng(0).random(CANARIES) < 0.5
BOTH = pytest.mark.parametrize("command", ["federate", "train"])


@pytest.fixture
def data(tmp_path):
    """Each canary has a feature of its own, and is a training row or not by the toss of a coin."""
    x, y = np.eye(CANARIES, dtype="float32"), np.arange(CANARIES) % 2
    np.savez(tmp_path / "rows.npz", x_train=x[PLANTED], y_train=y[PLANTED], x_test=0 * x[:8], y_test=y[:8])
    return tmp_path / "rows.npz"


def run(command, data, out, secret=SECRET, **changes):
    options = {"data": data, "model": LINEAR, "epsilon": 2, "delta": 1e-7, "batch_size": 272, "clip": 0.1}
    options |= {"optimizer": "sgd", "learning_rate": 1, "schedule": "constant", "method": "dense", "accountant": "rdp"}
    if command == "federate":
        config = training.FederateConfig(**options | {"clients": 1, "rounds": 3, "local_steps": 1} | changes)
    else:
        config = training.Config(**options | {"epochs": 3, "attack_examples": 0, "weight_decay": 0} | changes)
    return getattr(training, command)(config, out, secret=secret, progress=False)


def kernel(out):
    return checkpoints.read(out / "model").arrays["params/kernel"]


def audited_epsilon(out):
    """A lower bound at 95% from one run, by Steinke, Nasr and Jagielski (2023); delta's term is negligible here."""
    order = np.argsort((kernel(out) @ [-1, 1]) * (2 * (np.arange(CANARIES) % 2) - 1))
    right = np.sum(~PLANTED[order[: GUESSES // 2]]) + np.sum(PLANTED[order[-GUESSES // 2 :]])
    return special.logit(stats.beta.ppf(0.05, right, GUESSES - right + 1))


@BOTH
def test_an_audit_stays_below_epsilon_and_catches_a_run_without_noise(command, data, tmp_path, monkeypatch):
    report = run(command, data, tmp_path / "honest")
    assert 0 < audited_epsilon(tmp_path / "honest") < report["privacy"]["epsilon"] <= 2
    monkeypatch.setattr(_gradient, "_with_noise", lambda key, total, deviation: total)
    run(command, data, tmp_path / "broken")
    assert audited_epsilon(tmp_path / "broken") > 2


def test_an_audit_of_people_stays_below_epsilon_and_catches_too_little_noise_or_a_guarantee_for_rows(
    data, tmp_path, monkeypatch
):
    """Each canary is a person with 8 rows, which are planted together."""
    arrays, who = dict(np.load(data)), np.tile(np.arange(PLANTED.sum()), 8)
    np.savez(data, **arrays | {name: arrays[name][who] for name in ("x_train", "y_train")}, who_train=who)

    def audit(name, **options):
        stated = run("train", data, tmp_path / name, epsilon=3, **options)["privacy"]["epsilon"]
        return audited_epsilon(tmp_path / name) / stated

    assert 0 < audit("honest", person_column="who") < 1 < audit("by rows", batch_size=8 * 272)
    noise = _gradient._with_noise
    monkeypatch.setattr(_gradient, "_with_noise", lambda key, total, deviation: noise(key, total, deviation / 10))
    assert audit("a tenth of the noise", person_column="who") > 1


@pytest.mark.cpu
def test_clients_on_several_devices_each_add_the_noise_of_their_account(data, tmp_path):
    report = run("federate", data, tmp_path / "run", clients=2, per_round=2, batch_size=50, local_steps=2)
    clients = report["privacy"]["clients"]
    variance = sum(c["steps"] * (0.1 * c["noise_multiplier"] / c["sample_rate"] / PLANTED.sum()) ** 2 for c in clients)
    assert kernel(tmp_path / "run")[~PLANTED].std() == pytest.approx(variance**0.5, rel=0.1)
    assert report["environment"]["devices"].startswith("2 x") and [c["steps"] for c in clients] == [6, 6]


@BOTH
def test_other_private_rows_are_refused_and_another_order_is_not(command, data, tmp_path, monkeypatch):
    report, arrays = run(command, data, tmp_path / "run"), dict(np.load(data))
    np.savez(data, **arrays | {name: arrays[name][::-1] for name in ("x_train", "y_train")})
    assert run(command, data, tmp_path / "run") == report
    arrays["y_train"][0] ^= 1
    np.savez(data, **arrays)
    for out in (tmp_path / "run", shutil.copytree(tmp_path / "run", tmp_path / "moved")):
        with pytest.raises(ValueError, match="trained on other private rows"):
            run(command, data, out)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another account"))
    monkeypatch.setattr(Progress, "say", lambda self, message: said.append(message))
    said = []
    assert run(command, data, tmp_path / "run") == report and "only their number is checked" in said[0]


@BOTH
def test_a_damaged_model_is_rebuilt_at_no_cost_in_privacy(command, data, tmp_path):
    out = tmp_path / "run"
    report, before = run(command, data, out), kernel(out)

    def damage():
        file = max((path for path in (out / "model").rglob("d/*")), key=lambda path: path.stat().st_size)
        file.write_bytes(file.read_bytes()[:99])

    damage()
    assert run(command, data, out, secret=None) == report and (kernel(out) == before).all()
    assert (out / "model.damaged-0").is_dir()
    damage()
    shutil.rmtree(out / "checkpoints")
    with pytest.raises(ValueError, match="no checkpoint to rebuild it from"):
        run(command, data, out)


@BOTH
def test_a_restart_keeps_lost_work_counted_and_draws_a_new_key(command, data, tmp_path, monkeypatch):
    save, out = RunFolder.save_checkpoint, tmp_path / "run"

    def dying(folder, step, *rest):
        assert json.loads((folder.path / "ledger.json").read_text())["released"] == step
        if step == 2:
            raise KeyboardInterrupt
        save(folder, step, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunFolder, "save_checkpoint", dying)
        run(command, data, out, secret=None)
    ledger = (out / "ledger.json").read_text()
    for name, damage in {
        "missing": None,
        "damaged": "{",
        "older": ledger.replace('"released": 2', '"released": 0'),
    }.items():
        (out / "ledger.json").unlink() if damage is None else (out / "ledger.json").write_text(damage)
        with pytest.raises(ValueError, match=f"ledger .* is {name}"):
            run(command, data, out)
    (out / "ledger.json").write_text(ledger)

    twin = shutil.copytree(out, tmp_path / "twin")
    report, _ = (run(command, data, folder, secret=None, microbatch=8) for folder in (out, twin))
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [row.get("round") or row["step"] for row in rows] == ([1, 3] if command == "federate" else [1, 2, 3])
    assert report["privacy"]["clients"][0]["steps"] == 3 and 1.98 < report["privacy"]["epsilon"] <= 2
    assert report["privacy"]["lost_share"] == 1 / 3 and not np.allclose(kernel(out), kernel(twin))
    for name in ("checkpoints", "model"):
        shutil.rmtree(out / name)
    with pytest.raises(ValueError, match="spent its whole budget"):
        run(command, data, out)


@BOTH
def test_what_no_guarantee_covers_needs_a_flag(command, data, tmp_path):
    report = run(command, data, tmp_path / "run", unsafe_diagnostics=True)
    first = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[0])
    assert first["loss"] == pytest.approx(np.log(2), rel=0.1) and "training losses" in report["privacy"]["not_private"]
    assert "NOT private" in (tmp_path / "run/report.html").read_text()

    arrays = dict(np.load(data))
    np.savez(tmp_path / "all.npz", x=arrays["x_train"], y=arrays["y_train"])
    with pytest.raises(ValueError, match="--public-split"):
        run(command, tmp_path / "all.npz", tmp_path / "other")
    np.savez(data, **arrays | {"y_train": np.r_[7, arrays["y_train"][1:]]})
    with pytest.raises(ValueError, match="'7' is in training rows only"):
        run(command, data, tmp_path / "other")


def test_which_rows_are_public_does_not_depend_on_private_labels(tmp_path):
    x, y, config = np.arange(200.0)[:, None], np.arange(200) % 2, {"epsilon": 1, "public_split": True, "seed": 0}

    def public(y, **arrays):
        np.savez(tmp_path / "rows.npz", x=x, y=y, **arrays)
        dataset = load_data(str(tmp_path / "rows.npz"), config | {"validation": 0})
        rows = read_rows(training.FederateConfig(data=tmp_path / "rows.npz", **config))
        assert dataset.classes == rows.classes
        return dataset.test.x.ravel().tolist(), rows.test.columns["x"].ravel().tolist()

    private = x[:, 0] == min(set(range(200)) - set(public(y)[0]))
    assert public(y ^ private, classes=["zebra", "ant"]) == public(y)
    with pytest.raises(ValueError, match="'rare' is in training rows only"):
        public(np.where(private, "rare", np.take(["a", "b"], y)), classes=["a", "b"])


@pytest.mark.slow
def test_low_rank_image_models_train_privately_with_batch_norm_frozen(tmp_path):
    model = "tests.training.user_models:normalized"
    config = training.Config(model=model, epsilon=6, epochs=20, rank=4, learning_rate=0.03, attack_examples=0)
    report = training.train(config, tmp_path, secret=SECRET, progress=False)
    statistics = [a for name, a in checkpoints.read(tmp_path / "model").arrays.items() if name.endswith("/mean")]
    assert report["clean_accuracy"] > 0.5 and report["compression"]["rate"] > 0 and not np.any(statistics[0])
    ((row,),) = training.evaluate_runs(tmp_path, ensemble="quick", limit=8, progress=False)
    assert row["examples"] == 8 and "Privacy" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("rows", "delta"), [(10, 1e-5), (99_999, 1e-5), (100_000, 1e-6), (2_000_000, 1e-7)])
def test_the_default_delta_is_below_one_in_the_number_of_rows(rows, delta):
    x, y = np.zeros((rows, 1), "f"), np.zeros(rows, "i")
    held = Split(np.arange(2, dtype="f")[:, None], np.arange(2))
    dataset = Dataset(Split(x, y), held, held, ("a", "b"), None)
    assert with_defaults(training.Config(epsilon=1), dataset, pretrained=False).delta == delta

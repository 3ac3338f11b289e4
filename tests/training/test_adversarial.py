import base64
import dataclasses
import json
import re
import shutil

import jax
import numpy as np
import pytest

from robustlr import data, training
from robustlr.objectives._objective import METHODS
from robustlr.reports import summary
from robustlr.store._folder import RunFolder
from robustlr.store._identity import check_run, with_stored_defaults
from robustlr.store.checkpoints import restore_model
from robustlr.tasks import Classification
from robustlr.training import Config, _feed, _loop, _monitor
from robustlr.training._adversarial import bounded
from robustlr.training._optimizers import inner_optimizer, learning_rate
from robustlr.training._planning import make_plan
from tests.helpers import KEY, ROOT, assert_close

MODELS = "tests.training.user_models"
BASE = Config(model=f"{MODELS}:stack", adversarial="n-fgsm", eps=0.1, epochs=3, learning_rate=0.01, attack_examples=0)
FREE = dataclasses.replace(
    BASE, adversarial="free", adversarial_steps=3, penalty="elle-a", rank=8, epochs=4, monitor_examples=32
)


def train(config, out, **changes):
    return training.train(dataclasses.replace(config, **changes), out, progress=False)


def plan(**changes):
    return make_plan(dataclasses.replace(BASE, **changes))


def metrics(folder):
    return [json.loads(line) | {"seconds": 0} for line in (folder / "metrics.jsonl").read_text().splitlines()]


def line(epoch, pgd, verdict="healthy", parameters=10):
    return {"epoch": epoch, "parameters": parameters, "checkup": {"attack": "pgd", "pgd": pgd, "verdict": verdict}}


@pytest.fixture
def failing_late(monkeypatch):
    """The monitor sees the true figures, but for a PGD accuracy of zero after the second epoch."""
    examine = _monitor.Monitor.examine

    def spoilt(monitor, params, model_state, history, done):
        checkup = examine(monitor, params, model_state, history, done)
        return checkup if len(history) < 2 else checkup | {"pgd": 0.0, "verdict": "overfitted"}

    monkeypatch.setattr(_monitor.Monitor, "examine", spoilt)


@pytest.mark.slow
def test_the_best_epoch_is_kept_and_a_run_resumed_between_replays_repeats_it(tmp_path, monkeypatch, failing_late):
    report = train(FREE, tmp_path / "whole")
    monitor, rows = report["monitor"], metrics(tmp_path / "whole")
    assert (monitor["kept_epoch"], monitor["overfitted_epochs"], monitor["verdict"]) == (2, [3, 4], "overfitted")
    model, validation = training.load(tmp_path / "whole"), data.load("digits").validation
    accuracy = np.mean(np.asarray(model(validation.x)).argmax(-1) == validation.y)
    assert accuracy == report["validation_accuracy"] == rows[1]["validation_accuracy"] != rows[3]["validation_accuracy"]
    assert rows[1]["penalty"] > 0 and rows[1]["penalty_weight"] > 0 and rows[1]["checkup"]["pgd"] > 0.2
    page = (tmp_path / "whole" / "report.html").read_text()
    assert "overfitted catastrophically, first in epoch 3. Raise --penalty-share" in summary(report)
    plots = [base64.b64decode(svg) for svg in re.findall('alt="[^"]*over time" src="[^,]*,([^"]*)', page)]
    assert "overfitted catastrophically" in page and len(plots) == 6 and not any(b"mathdefault" in p for p in plots)

    save = RunFolder.save_checkpoint

    def stop_before_saving(folder, step, *rest):
        if step == 80:  # The second epoch's model is stored, and its checkpoint is not.
            raise KeyboardInterrupt
        save(folder, step, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(_loop, "CHECKPOINT_SECONDS", 0)
        patch.setattr(RunFolder, "save_checkpoint", stop_before_saving)
        with pytest.raises(KeyboardInterrupt):
            train(FREE, tmp_path / "broken")
    train(FREE, tmp_path / "broken")
    assert metrics(tmp_path / "broken") == rows
    assert_close(training.load(tmp_path / "broken").params, model.params, 0)
    assert [path.name for path in (tmp_path / "broken" / "best").iterdir()] == ["2"]
    shutil.rmtree(tmp_path / "broken" / "best")
    (tmp_path / "broken" / "report.html").unlink()
    assert train(FREE, tmp_path / "broken")["clean_accuracy"] == report["clean_accuracy"]


def test_an_adversarial_run_stored_in_format_1_opens_with_its_controller_and_its_best_model(tmp_path):
    folder = RunFolder(shutil.copytree(ROOT / "tests/stored/adversarial-run-1", tmp_path / "run"))
    run = make_plan(with_stored_defaults(dataclasses.replace(FREE, penalty_warmup=0), folder.read_json("run.json")))
    assert check_run(folder, {"command": "train", "config": vars(run.config)} | run.describe())
    step, state, history = folder.load_checkpoint(run.state_template, print)
    assert step == state.objective_state.count == state.objective_state.controller.count == 80
    assert 0.09 < abs(state.objective_state.perturbation).max() < 0.101
    kept = _monitor.kept_epoch(run, history)
    params, _ = restore_model(folder.best / str(kept["epoch"]), state.params, state.model_state)
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == kept["parameters"]


@pytest.mark.slow
def test_a_stored_run_s_best_model_meets_apgd_before_it_competes_with_later_epochs(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/adversarial-run-1", tmp_path / "run")
    before = metrics(folder)
    report = train(FREE, folder, penalty_warmup=0)
    rows = metrics(folder)
    assert rows[0]["checkup"] == before[0]["checkup"] | {"attack": "pgd"}
    strong = {row["epoch"]: row.get("recheck", row["checkup"]) for row in rows if "recheck" in row or row["epoch"] > 2}
    assert 2 in strong and {checkup["attack"] for checkup in strong.values()} == {"apgd"}
    assert report["monitor"]["best_pgd"] == max(checkup["pgd"] for checkup in strong.values())
    assert "accuracy under APGD" in summary(report)


def test_a_figure_from_pgd_never_beats_one_from_apgd():
    history = [line(1, 0.9), line(2, 0.8) | {"recheck": {"attack": "apgd", "pgd": 0.6}}, line(3, 0.5)]
    history[2]["checkup"]["attack"] = "apgd"
    run = plan(rank=8)
    assert [_monitor.best_epoch(run, history[:count])["epoch"] for count in (1, 3)] == [1, 2]
    assert _monitor.best_epoch(run, history[::2])["epoch"] == 3


@pytest.mark.slow
def test_too_heavy_a_penalty_is_reported_as_a_collapse(tmp_path):
    options = {"model": "convnet", "width": 0.25, "method": "dense", "learning_rate": 0.1, "eps": 0.5}
    report = train(BASE, tmp_path, penalty="elle", penalty_weight=1e6, **options)
    assert report["monitor"]["verdict"] == "collapsed" and "Lower --penalty-weight" in summary(report)
    assert training.load(tmp_path).params["hidden"]["bias"].shape == (25,)


@pytest.mark.parametrize(
    ("adversarial", "penalty"), list(zip(METHODS, ["elle-a-imagenet", "gradalign-a", "llr", "cure"] * 3, strict=True))
)
def test_every_objective_makes_a_step_for_a_model_with_state(adversarial, penalty):
    run = plan(adversarial=adversarial, penalty=penalty, model=f"{MODELS}:small", method="dense", precision="bfloat16")
    state, batch = run.state_template(), run.dataset.train.take(slice(32))
    after = jax.eval_shape(lambda state: run.step()(state, KEY, 0, batch.x, batch.y, False), state)
    assert jax.tree.map(lambda a: (a.shape, a.dtype), after) == jax.tree.map(lambda a: (a.shape, a.dtype), state)


def test_free_training_replays_each_batch_and_goes_on_through_the_data():
    steps = [x for _, (x, _) in _feed.batches(plan(adversarial="free", adversarial_steps=3, rank=8), 0)]
    once = [x for _, (x, _) in _feed.batches(plan(epochs=1, rank=8), 0)]
    np.testing.assert_array_equal(steps, np.repeat(once, 3, axis=0))


def test_a_constant_model_is_never_the_best_and_nor_is_one_that_is_too_large():
    history = [line(1, 0.9, parameters=10**6), line(2, 0.05), line(3, 0.05, "overfitted"), line(4, 0.1, "collapsed")]
    assert _monitor.best_epoch(plan(rank=8), history)["epoch"] == 1
    assert _monitor.best_epoch(plan(compression=0.25), history)["epoch"] == 3


@pytest.mark.parametrize(
    ("penalty", "levels", "weight"),
    [("elle", 8, 1000), ("elle", 10, 5000), ("elle", 26, 10_000), ("elle-a", 1, 4000), ("gradalign", 8, 0.2)],
)
def test_the_preset_has_the_paper_s_weights(penalty, levels, weight):
    config = plan(preset="elle-paper", penalty=penalty, eps=levels / 255, method="dense").config
    assert (config.penalty_weight, config.penalty_share, config.eps_warmup) == (weight, None, 0)


@pytest.mark.parametrize("exponent", [1e-6, 0.6, 1.0])
def test_the_bounded_loss_weights_the_cross_entropy_s_gradient_by_a_power_of_the_probability(exponent):
    logits, y = 3 * np.random.default_rng(0).standard_normal((16, 5), np.float32), np.arange(16) % 5
    p = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    gradient = jax.grad(lambda logits: bounded(Classification().loss, exponent)(logits, y).sum())(logits)
    assert_close(gradient, p[range(16), y, None] ** exponent * (p - np.eye(5)[y]))


def test_the_paper_s_schedules():
    config = plan(optimizer="sgd", learning_rate=0.2, schedule="cyclic", warmup=0.5, rank=8, clip=0).config
    rates = jax.vmap(learning_rate(config, 1000))(np.array([0, 250, 500, 750, 1000]))
    assert_close(rates, np.array([0, 0.1, 0.2, 0.1, 0]), 1e-3)
    optimizer, w = inner_optimizer(config, 4), np.zeros(1, np.float32)
    state, momenta = optimizer.init(w), []
    for _ in range(5):
        _, state = optimizer.update(w, state, w)
        momenta.append(state[1].hyperparams["momentum"])
    assert_close(np.array(momenta[2:]), np.array([0.8, 0.85, 0.9]))
    assert plan(optimizer="sgd", schedule="cyclic", rank=8).state_template()  # `dlrt` can carry that momentum.
    stepped = learning_rate(dataclasses.replace(config, schedule="steps", warmup=0.1), 100)
    assert_close(jax.vmap(stepped)(np.array([49, 50, 74, 75])), np.array([0.2, 0.02, 0.02, 0.002]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eps": -0.1}, "--eps must be at least 0"),
        ({"eps": None}, "needs one radius"),
        ({"eps": (0.1, 0.2)}, "needs one radius"),
        ({"eps": 8}, "did you mean 8/255"),
        ({"adversarial": "nfgsm"}, "--adversarial must be one of fgsm, rs-fgsm, n-fgsm"),
        ({"adversarial": None, "penalty": "elle"}, "--penalty needs --adversarial"),
        ({"penalty_weight": 3}, "--penalty-weight needs --penalty"),
        ({"penalty": "elle", "penalty_weight": 3, "penalty_share": 0.1}, "not both"),
        ({"adversarial_steps": 3}, "is for pgd, trades, free"),
        ({"keep": "best", "validation": 0}, "--validation"),
        ({"preset": "elle-paper", "penalty": "llr"}, "no weight for --penalty llr"),
        ({"width": 2}, "take a width"),
        ({"model": f"{MODELS}:noisy", "penalty": "elle"}, "noise other than Flax's dropout"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        train(BASE, tmp_path / "run", **changes)
    assert not (tmp_path / "run").exists()

import base64
import dataclasses
import json
import re
import shutil

import jax
import numpy as np
import pytest
from flax import nnx

import robustlr
from robustlr import data, training
from robustlr.reports import summary, training_page
from robustlr.store._folder import RunFolder
from robustlr.training import Config, _loop
from tests.helpers import KEY, ROOT, assert_close

DEVICES = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
MODELS = "tests.training.user_models"
SMALL = Config(
    model=f"{MODELS}:small", epochs=3, rank=8, tolerance=0.6, learning_rate=0.01, augment="shift", attack_examples=0
)
STACK = Config(model=f"{MODELS}:stack", epochs=4, compression=0.25, learning_rate=0.01, attack_examples=64)


def rounding(key, input_shape, num_classes):
    return nnx.Sequential(
        lambda x: jax.numpy.round(16 * x).reshape(len(x), -1) / 16, nnx.Linear(64, 10, rngs=nnx.Rngs(key))
    )


def train(config, out, **changes):
    return training.train(dataclasses.replace(config, **changes), out, progress=False)


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    return folder, train(SMALL, folder)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stack")
    return folder, train(STACK, folder)


@pytest.mark.parametrize("run", ["small", "stack"])
def test_the_report_describes_the_model_that_loads(run, request):
    folder, report = request.getfixturevalue(run)
    model, test, size = training.load(folder), data.load("digits").test, report["compression"]
    assert report == json.loads((folder / "report.json").read_text())
    assert (report["format_version"], report["privacy"], report["environment"]["devices"]) == (1, None, DEVICES)
    assert report["clean_accuracy"] == np.mean(np.asarray(model(test.x)).argmax(-1) == test.y) > 0.6
    assert size["parameters"] == sum(leaf.size for leaf in jax.tree.leaves(model.params))
    assert size["dense_parameters"] == sum(leaf.size for leaf in jax.tree.leaves(robustlr.densify(model.params)))
    assert size["rate"] == 1 - size["parameters"] / size["dense_parameters"]
    assert size["multiply_adds"] < size["dense_multiply_adds"]
    assert metrics(folder)[-1]["parameters"] == size["parameters"]
    with pytest.raises(ValueError, match=r"floats of shape \[batch, 8, 8, 1\]"):
        model(test.x[..., 0])


def test_capacity_shrinks_between_epochs(small):
    first, *_, last = (row["capacities"]["conv/kernel"] for row in metrics(small[0]))
    assert first == [16, 16] and np.prod(last) < 0.5 * 256


def test_the_size_that_was_asked_for_is_reached(stack):
    assert 0.25 <= stack[1]["compression"]["rate"] < 0.27


def test_robust_accuracy_falls_with_the_radius_and_is_what_the_quick_ensemble_finds(stack):
    folder, report = stack
    accuracies = [row["accuracy"] for row in report["robust_accuracy"]]
    assert {row["attack"] for row in report["robust_accuracy"]} == {"apgd"} and "Under APGD" in summary(report)
    assert accuracies == sorted(accuracies, reverse=True) and accuracies[0] > accuracies[-1]
    model, test = training.load(folder), data.load("digits").test
    chosen = test.take(np.random.default_rng(0).permutation(len(test))[:64])
    problem = KEY, model.apply_fn, model.params, chosen.x, chosen.y
    direct = training.evaluate(*problem, norm="linf", eps=0.05, ensemble="quick", progress=False)
    assert accuracies[2] == pytest.approx(direct.accuracy, abs=0.02)


@pytest.mark.slow
def test_a_model_that_masks_its_gradients_is_broken_all_the_same_and_warned_of_once(tmp_path):
    config = Config(model=f"{__name__}:rounding", method="dense", epochs=1, learning_rate=0.05, attack_examples=16)
    report = train(config, tmp_path, eps=(0.01, 0.4))
    clean, _, attacked = (row["accuracy"] for row in report["robust_accuracy"])
    assert clean > 0.5 and attacked == 0
    for text in (summary(report), (tmp_path / "report.html").read_text()):
        assert text.count("the gradient is masked") == 1


def test_the_pgd_figures_of_a_stored_run_are_shown_as_diagnostics():
    report = RunFolder(ROOT / "tests/stored/run-1").read_json("report.json")
    for text in (summary(report), training_page(report, [], {})):
        assert "PGD" in text and "APGD" not in text and "a diagnostic, not robustness" in text


def test_the_page_is_self_contained_and_keeps_the_user_s_text_as_text(stack):
    page = (stack[0] / "report.html").read_text()
    images = dict(re.findall(r'<img alt="([^"]*)" src="data:image/svg\+xml;base64,([^"]*)"', page))
    assert {"Accuracy against radius", "Learning curve: loss", "Ranks over time", "Spectra"} <= set(images)
    assert all(b"<svg" in base64.b64decode(image) for image in images.values())
    assert not re.search(r"<script|<link|https?://|<b>\$", page) and "&lt;b&gt;$x_$/kernel" in page
    assert f"{stack[1]['clean_accuracy']:.1%}" in page


def test_a_run_resumed_inside_a_cycle_and_past_a_damaged_checkpoint_ends_with_the_same_weights(
    small, tmp_path, monkeypatch
):
    save = RunFolder.save_checkpoint

    def save_then_stop(folder, step, *rest):
        save(folder, step, *rest)
        if step == 61:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(_loop, "CHECKPOINT_SECONDS", 0)
        patch.setattr(_loop, "LOOK_EVERY", 7)
        patch.setattr(RunFolder, "save_checkpoint", save_then_stop)
        with pytest.raises(KeyboardInterrupt):
            train(SMALL, tmp_path)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["54", "61"]
    with pytest.raises(ValueError, match="not a finished run"):
        training.load(tmp_path)
    for path in contents(tmp_path / "checkpoints" / "61" / "arrays"):
        path.write_bytes(b"damaged")

    train(SMALL, tmp_path)
    assert_close(training.load(tmp_path).params, training.load(small[0]).params, 0)
    assert [row | {"seconds": 0} for row in metrics(tmp_path)] == [row | {"seconds": 0} for row in metrics(small[0])]
    assert (tmp_path / "checkpoints" / "61.damaged-0").is_dir()


def test_a_finished_run_is_left_alone_and_another_command_is_refused(small, tmp_path):
    folder, before = small[0], contents(small[0])
    assert train(SMALL, folder) == small[1]
    with pytest.raises(ValueError, match="another command: --seed was 0, and is now 1"):
        train(SMALL, folder, seed=1)
    with pytest.raises(ValueError, match="another command: --rank was 8, and is now 32"):
        train(SMALL, folder, rank=None)
    digits = data.load("digits").train
    np.savez(tmp_path / "other.npz", x=digits.x, y=digits.y)
    with pytest.raises(ValueError, match="another command: its --data was digits"):
        train(SMALL, folder, data=tmp_path / "other.npz")
    with RunFolder(folder).locked(), pytest.raises(ValueError, match="Another process"):
        train(SMALL, folder)
    assert contents(folder) == before


def test_a_run_of_a_later_format_is_refused(small, tmp_path):
    shutil.copytree(small[0], tmp_path / "run")
    (tmp_path / "run" / "run.json").write_text('{"format_version": 2}')
    with pytest.raises(ValueError, match="format version 2; this release reads 1"):
        training.load(tmp_path / "run")


@pytest.mark.parametrize(
    "options",
    [
        {"method": "dense", "optimizer": "sgd", "schedule": "constant", "validation": 0.0},
        {"method": "dlrt", "rank": 8, "precision": "bfloat16", "start": "calibration", "learning_rate": 0.01},
        {"preset": "paper", "rank": 8, "learning_rate": 0.01},
    ],
)
@pytest.mark.slow
def test_other_settings_learn(tmp_path, options):
    report = train(Config(model=STACK.model, epochs=3, attack_examples=0, **options), tmp_path)
    assert report["clean_accuracy"] > 0.85
    assert (report["compression"]["rate"] == 0) == (options.get("method") == "dense")


def fragile(tmp_path, bad):
    x = 1 + np.random.default_rng(0).random((200, 3))
    y = x[:, 1] > x[:, 2]
    train_x = x.copy()
    train_x[:bad, 0] = -1
    np.savez(tmp_path / "set.npz", x_train=train_x, y_train=y, x_test=x, y_test=y)
    options = {"batch_size": 8, "epochs": 4, "learning_rate": 0.1, "validation": 0.0, "attack_examples": 0}
    return Config(data=tmp_path / "set.npz", model=f"{MODELS}:fragile", method="dense", **options)


def test_non_finite_steps_are_skipped_and_counted(tmp_path):
    report = train(fragile(tmp_path, bad=1), tmp_path / "run")
    assert report["skipped_steps"] == 4 and report["clean_accuracy"] > 0.8


def test_a_run_that_stays_non_finite_stops_with_its_checkpoint_intact(tmp_path, monkeypatch):
    config, save = fragile(tmp_path, bad=0), RunFolder.save_checkpoint
    plan = training._train.make_plan(config)

    def save_then_spoil_the_data(*args):
        save(*args)
        plan.dataset.train.x[:, 0] = -1

    with monkeypatch.context() as patch:
        patch.setattr(training._train, "make_plan", lambda *_: plan)
        patch.setattr(RunFolder, "save_checkpoint", save_then_spoil_the_data)
        with pytest.raises(FloatingPointError, match="stopped at step 45"):
            train(config, tmp_path / "run")
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["25"]
    assert train(config, tmp_path / "run")["clean_accuracy"] > 0.8

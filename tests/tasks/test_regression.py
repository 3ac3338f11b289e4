import json

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_diabetes
from sklearn.metrics import r2_score, root_mean_squared_error

from robustlr import data, tasks, training
from robustlr.cli import main
from tests.helpers import assert_close

RNG = np.random.default_rng(0)
LINEAR = "tests.training.user_models:linear"


def table(path, y, name="label", **options):
    x = np.random.default_rng(1).normal(size=(len(y), 2)).round(2)
    pd.DataFrame({"a": x[:, 0], "b": x[:, 1], name: y}).to_csv(path, index=False, **options)
    return path


def load(source, **options):
    return tasks.load_task(training.Config(data=source, **options))


def targets(dataset):
    return sorted(np.concatenate([split.y for split in (dataset.train, dataset.validation, dataset.test)]))


@pytest.fixture(scope="module")
def diabetes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("diabetes")
    frame = load_diabetes(as_frame=True, scaled=False).frame
    frame[:350].to_csv(folder / "train.csv", index=False), frame[350:].to_csv(folder / "test.csv", index=False)
    config = training.Config(data=folder, label="target", epochs=8)
    return config, (run := tmp_path_factory.mktemp("run")), training.train(config, run, progress=False), frame[350:]


def test_the_report_has_scikit_learn_s_figures_for_what_predict_answers(diabetes):
    config, run, report, test = diabetes
    answers = training.predict(run, f"{config.data}/test.csv")
    expected = [r2_score(test.target, answers.values), root_mean_squared_error(test.target, answers.values)]
    assert [metric["value"] for metric in report["metrics"]] == pytest.approx(expected, rel=1e-4) and expected[0] > 0.4
    assert (report["config"]["task"], report["clean_accuracy"], report["robust_accuracy"]) == ("regression", None, [])
    with pytest.raises(ValueError, match="needs a model of classes"):
        _ = answers.probabilities


def test_the_commands_print_values_resume_and_refuse_attacks(diabetes, capsys):
    config, run, _, _ = diabetes
    assert main(["train", "--data", config.data, "--label", "target", "--epochs", "8", "--out", str(run)]) == 0
    assert "R² 0." in capsys.readouterr().out
    assert main(["predict", str(run), f"{config.data}/test.csv"]) == 0
    header, *lines = capsys.readouterr().out.splitlines()
    printed = [np.float32(line.split(",")[1]) for line in lines]
    assert header == "input,target" and printed == list(training.predict(run, f"{config.data}/test.csv").values)
    assert main(["evaluate", str(run)]) == 2 and "task is regression" in capsys.readouterr().err


def test_exports_give_values_in_the_target_s_units(diabetes, tmp_path):
    _, run, _, test = diabetes
    paths, x = training.export(run, tmp_path, formats=["safetensors", "stablehlo"]), np.float32(test)[:, :-1]
    expected = training.load(run)(x)
    compiled = jax.export.deserialize(bytearray(paths["stablehlo"].read_bytes()))
    assert_close([training.load(tmp_path)(x), compiled.call(x)], [expected, expected])
    assert abs(expected.mean() - test.target.mean()) < 15
    assert json.loads((tmp_path / "model.json").read_text())["data"]["target"]["name"] == "target"


def test_a_warm_start_keeps_the_scale_of_its_model(diabetes, tmp_path):
    config, run, _, _ = diabetes
    plan = training.make_plan(training.Config(data=config.data, warm_start=run))
    x = plan.dataset.test.inputs()
    assert_close(plan.network.infer(plan.network.params, plan.network.state, x), training.load(run)(x))
    with pytest.raises(ValueError, match="trained on the target"):
        training.make_plan(training.Config(data=config.data, warm_start=run, label="bmi"))
    with pytest.raises(ValueError, match="that of --warm-start"):
        training.make_plan(training.Config(data=config.data, warm_start=run, task="classification"))


@pytest.mark.parametrize(
    ("y", "name", "task"),
    [
        (RNG.normal(size=200), "label", "regression"),
        (RNG.normal(size=12), "label", "regression"),
        (RNG.integers(18, 56, 600), "label", "regression"),
        (RNG.geometric(0.12, 2000).clip(max=30), "visits", "regression"),
        (np.arange(200) % 20 * 5, "label", "classification"),
        (np.arange(200) % 4 + 0.5, "label", "classification"),
        (np.arange(380) % 38, "label", "classification"),
        (np.repeat(range(26), [40] * 25 + [8]), "label", "classification"),
        (np.repeat(np.delete(range(30), 7), 10), "label", "classification"),
        (np.repeat(range(40), RNG.permutation(np.geomspace(3, 200, 40).astype(int))), "label", "classification"),
        (RNG.integers(26, size=90), "label", "classification"),
        (RNG.normal(19, 7, 900).round().clip(0, 37), "label", "regression"),
        (np.arange(380) % 38 * 7, "product_code", "classification"),
        ([f"w{n % 30}" for n in range(300)], "label", "classification"),
    ],
)
def test_the_target_decides_the_task(tmp_path, y, name, task):
    assert load(table(tmp_path / "a.csv", y, name), label=name)[1].name == task


def test_the_user_overrides_it_and_a_stored_run_keeps_it(tmp_path):
    ages = table(tmp_path / "ages.csv", np.arange(380) % 38 + 18)
    assert len(load(ages, task="classification")[1].classes) == 38
    stored = {"data": {"task": "classification", "classes": list(map(str, range(18, 56))), "preprocessing": None}}
    assert len(tasks.load_task(training.Config(data=ages), stored)[0].classes) == 38
    assert targets(load(table(tmp_path / "few.csv", [1, 5] * 20), task="regression")[0]) == [1] * 20 + [5] * 20


def test_arrays_of_whole_numbers_stay_classes_for_images(tmp_path):
    y = np.arange(300) % 30 * 3
    np.savez(tmp_path / "rows.npz", x=RNG.random((300, 4)), y=y[:, None])
    np.savez(tmp_path / "images.npz", x=RNG.random((300, 4, 4)), y=y)
    assert targets(load(tmp_path / "rows.npz")[0]) == sorted(y)
    assert len(load(tmp_path / "images.npz")[1].classes) == 30
    assert load(tmp_path / "images.npz", task="regression")[1].outputs == 1


@pytest.mark.parametrize(
    ("cell", "options"),
    [("{:.3f}", {}), ("${:,.2f}", {}), (None, {"sep": ";", "decimal": ",", "float_format": "%.3f"})],
)
def test_a_target_is_read_as_spreadsheets_write_it(tmp_path, cell, options):
    y = np.arange(60) * (40.25 if cell else 0.125) + 1
    path = table(tmp_path / "a.csv", list(map(cell.format, y)) if cell else y, **options)
    assert targets(load(path)[0]) == targets(data.load(path, regression=True)) == list(y)


@pytest.mark.parametrize(
    ("cell", "options", "message"),
    [
        ("", {}, "line 7.*has no value"),
        ("dear", {}, "line 7.*must be a number.*remove the row.$"),
        ("1e60", {}, "line 7.*too large"),
        ("1", {"task": "ranking"}, "--task must be one of classification, regression"),
        ("1", {"adversarial": "fgsm", "eps": 0.1}, "--adversarial needs a model of classes"),
        ("1", {"preset": "compress"}, "--preset compress.*needs a model of classes"),
        ("1", {"attack_examples": 5}, "--attack-examples needs a model of classes"),
    ],
)
def test_a_mistake_is_named(tmp_path, cell, options, message):
    path = table(tmp_path / "a.csv", [cell if n == 5 else f"{n}.5" for n in range(50)])
    with pytest.raises(ValueError, match=message):
        training.train(training.Config(data=path, **options), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_under_a_budget_public_rows_alone_decide_the_task_and_its_scale(tmp_path):
    def task(private, public):
        table(tmp_path / "train.csv", private), table(tmp_path / "test.csv", public)
        return load(tmp_path, epsilon=1)[1]

    public = RNG.normal(size=40).round(3)
    chosen = task(RNG.normal(size=100), public)
    assert chosen == task([0, 1] * 50, public) and (chosen.mean, chosen.std) == pytest.approx(
        (public.mean(), public.std())
    )
    with pytest.raises(ValueError, match="in training rows only"):
        task(np.arange(100) * 3, [0, 3] * 20)


def test_a_private_regression_learns(tmp_path):
    x = RNG.normal(size=(2200, 3))
    y = 100 + 20 * x[:, 0]
    np.savez(tmp_path / "a.npz", x_train=x[200:], y_train=y[200:], x_test=x[:200], y_test=y[:200])
    config = training.Config(
        data=tmp_path / "a.npz", model=LINEAR, method="dense", epsilon=8, epochs=10, learning_rate=0.05
    )
    assert training.train(config, tmp_path / "run", progress=False, secret="s" * 16)["metrics"][0]["value"] > 0.9

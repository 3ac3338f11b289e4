"""The command as users meet it: installed elsewhere, killed, and on real data."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from robustlr import data, training
from robustlr.data._text import Columns, text_pool
from tests.helpers import ROOT, assert_close, command, run

pytestmark = pytest.mark.slow
DATA = Path(os.environ.get("ROBUSTLR_DATA", "."))
needs_data = pytest.mark.skipif("ROBUSTLR_DATA" not in os.environ, reason="ROBUSTLR_DATA is not set")


@needs_data
def test_a_pretrained_model_is_calibrated_trained_and_loaded_again(tmp_path):
    photos = data.load(DATA / "ucmerced64", validation=0).train
    photos = photos.take(photos.y < 3)
    np.savez(tmp_path / "photos.npz", x=photos.x[:, ::2, ::2], y=photos.y)
    options = {"model": "timm/resnet18.a1_in1k", "compression": 0.9, "epochs": 1, "attack_examples": 0}
    report = training.train(training.Config(data=tmp_path / "photos.npz", **options), tmp_path / "run", progress=False)
    assert report["config"]["start"] == "calibration" and 0.9 <= report["compression"]["rate"] < 0.901
    test = data.load(tmp_path / "photos.npz").test
    accuracy = np.mean(np.asarray(training.load(tmp_path / "run")(test.inputs())).argmax(-1) == test.y)
    assert accuracy == pytest.approx(report["clean_accuracy"]) and accuracy > 0.6


def test_a_built_wheel_installs_trains_and_compresses_outside_the_checkout(tmp_path, compile_quickly):
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    run([sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], env=clean)
    run([sys.executable, "-m", "venv", tmp_path / "env"], env=clean)
    run([tmp_path / "env/bin/pip", "install", "--no-compile", *tmp_path.glob("robustlr-*.whl")], env=clean)
    run([tmp_path / "env/bin/robustlr", "train", "--epochs", 2, "--out", "run"], cwd=tmp_path, env=clean)
    assert json.loads((tmp_path / "run/report.json").read_text())["clean_accuracy"] > 0.85
    flags = "--model run --compression 0.9 --recover-steps 20 --out small"
    run([tmp_path / "env/bin/robustlr", "compress", *flags.split()], cwd=tmp_path, env=clean)
    report = json.loads((tmp_path / "small/report.json").read_text())
    assert report["agreement"] > 0.9 and (tmp_path / "small" / report["file"]).is_file()


def test_a_run_killed_again_and_again_ends_with_the_weights_of_an_unbroken_one(tmp_path, monkeypatch, compile_quickly):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "compiled"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    options = ["--model", "tests.training.user_models:small", "--epochs", 6, "--rank", 8, "--tolerance", 0.5]
    options += ["--augment", "shift", "--attack-examples", 0]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    run(command(*options, "--out", whole), cwd=ROOT)

    # As the folder appears, while a checkpoint is half written, just after one, and while the report is made.
    for sign in ("run.json", "checkpoints/80*", "checkpoints/160", "model"):
        with subprocess.Popen(command(*options, "--out", broken), cwd=ROOT, stderr=subprocess.DEVNULL) as process:
            while not any(broken.glob(sign)) and process.poll() is None:
                time.sleep(0.01)
            process.kill()
        assert process.returncode == -9
    run(command(*options, "--out", broken), cwd=ROOT)

    assert_close(training.load(broken).params, training.load(whole).params, 0)
    assert [json.loads(line)["epoch"] for line in (broken / "metrics.jsonl").read_text().splitlines()] == [*range(1, 7)]


@needs_data
@pytest.mark.parametrize(
    ("source", "sizes", "shape", "classes"),
    [
        ("cifar10", (50_000, 10_000), (32, 32, 3), 10),
        ("mnist/mnist.npz", (60_000, 10_000), (28, 28, 1), 10),
        ("ucmerced64", (1_680, 420), (64, 64, 3), 21),
    ],
)
def test_real_sets_load_with_their_own_splits(source, sizes, shape, classes):
    dataset = data.load(DATA / source, validation=0)
    assert (len(dataset.train), len(dataset.test)) == sizes
    assert (dataset.input_shape, len(dataset.classes), dataset.bounds) == (shape, classes, (0, 1))


@needs_data
@pytest.mark.parametrize(
    ("source", "task", "rows"),
    [("sst2", "classification", 68_221), ("qnli", "classification", 5_463), ("hellaswag", "multiple-choice", 1_000)],
)
def test_real_text_loads_whole(source, task, rows):
    pool = text_pool([str(DATA / source)], Columns())
    assert (pool.task, len(pool), "pair" in pool.columns) == (task, rows, source == "qnli")

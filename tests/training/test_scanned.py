import dataclasses

import numpy as np
import pytest

import robustlr
from robustlr import data, training
from tests.helpers import assert_close

pytestmark = pytest.mark.slow


def test_layers_under_a_scan_are_trained_reported_exported_and_frozen(tmp_path):
    config = training.Config(model="tests.training.user_models:scanned", rank=4, epochs=3, attack_examples=0)
    report = training.train(dataclasses.replace(config, learning_rate=0.01), tmp_path / "run", progress=False)
    factorised = [layer["path"] for layer in report["layers"] if layer["rank"]]
    assert factorised == ["blocks/Dense_0/kernel/0", "blocks/Dense_0/kernel/1"]
    model, test = training.load(tmp_path / "run"), data.load("digits").test
    assert report["clean_accuracy"] == np.mean(np.asarray(model(test.x)).argmax(-1) == test.y) > 0.8

    files = training.export(tmp_path / "run", formats=["safetensors", "stablehlo"])
    assert_close(training.load(files["safetensors"])(test.x), model(test.x))

    warm = training.Config(warm_start=tmp_path / "run", freeze=("blocks",), epochs=1, attack_examples=0)
    training.train(warm, tmp_path / "warm", progress=False)
    blocks = [robustlr.densify(m.params)["blocks"] for m in (model, training.load(tmp_path / "warm"))]
    assert_close(*blocks, 0)

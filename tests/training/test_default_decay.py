"""The weight decay that `train` chooses."""

import numpy as np
import pytest

from robustlr import data, training
from robustlr.training._defaults import with_defaults

DIGITS = data.load("digits")


def decay(dataset=DIGITS, pretrained=True, **options):
    config = training.Config(batch_size=len(dataset.train) // 10, **options)
    return with_defaults(config, dataset, pretrained=pretrained).weight_decay


@pytest.mark.parametrize(("epochs", "rate"), [(50, 0.003), (100, 0.003), (100, 0.01), (2000, 0.001)])
def test_it_shrinks_the_cores_of_every_long_fine_tuning_alike(epochs, rate):
    per_step = rate * decay(epochs=epochs, learning_rate=rate)
    assert (1 - per_step) ** (10 * epochs) == pytest.approx(np.exp(-0.6), rel=0.02)


def test_it_is_bounded_for_very_short_and_very_long_runs():
    assert (decay(epochs=1), decay(epochs=100_000)) == (0.5, 0.01)


@pytest.mark.parametrize(
    "options",
    [
        {"pretrained": False},
        {"method": "dense"},
        {"method": "simultaneous"},
        {"optimizer": "muon"},
        {"adversarial": "fgsm", "eps": 0.1},
        {"preset": "compress"},
        {"epsilon": 6},
        {"kernel_scale": 0},
        {"weight_decay": 0.01},
        {"train_only": ["head"]},
        {"freeze": ["stem"]},
    ],
)
def test_other_runs_have_the_usual_one(options):
    assert decay(**options) == 0.01


def test_a_table_has_the_usual_one(tmp_path):
    np.savez(tmp_path / "rows.npz", x=np.random.default_rng(0).normal(size=(100, 5)), y=np.arange(100) % 2)
    assert decay(data.load(tmp_path / "rows.npz")) == 0.01

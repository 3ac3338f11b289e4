import dataclasses
import json

import numpy as np
import pytest

from robustlr import data, training
from robustlr.cli import main
from robustlr.tasks._default_model import default_model
from robustlr.training._defaults import with_defaults
from robustlr.training._planning import make_plan
from tests.pictures import blank_dataset

MODEL = "tests.training.user_models:stack"


def chosen(dataset=None, pretrained=True, **options):
    return with_defaults(training.Config(**options), dataset or blank_dataset(classes=2), pretrained=pretrained)


def test_the_radius_follows_the_data_and_the_norm():
    assert chosen(preset="compress").eps == (1 / 255,) and chosen(preset="robust").eps == (8 / 255,)
    assert chosen(preset="robust", norm="l2").eps == (0.5,) and chosen(data.load("digits"), preset="robust").eps == (
        0.1,
    )


def test_the_tuned_rate_is_only_for_the_model_and_optimizer_that_it_was_tuned_with():
    large = blank_dataset(classes=2)
    large = dataclasses.replace(large, train=large.train.take(np.zeros(10_000, int)))
    tuned = {"model": default_model(large, "robust")}
    cases = tuned, {"model": "vgg11"}, *(tuned | {"optimizer": name} for name in ("adamw", "sgd"))
    configs = [chosen(large, False, preset="robust", **case) for case in cases]
    assert [config.learning_rate for config in configs] == [0.06, 0.03, 0.01, 0.05]
    assert [config.loss_exponent for config in configs] == [0.6, None, 0.6, 0.6]
    for other in ({"teacher": "run"}, {"adversarial": "trades"}, {"penalty": "elle"}):
        assert chosen(large, False, preset="robust", **tuned | other).loss_exponent is None


def test_the_robust_preset_has_muon_from_scratch_unless_an_optimizer_is_given():
    later, dataset = dataclasses.replace(training.Config(), preset="robust"), blank_dataset(classes=2)
    assert [with_defaults(later, dataset, pretrained=p).optimizer for p in (False, True)] == ["muon", "adamw"]
    assert chosen(pretrained=False, preset="robust", optimizer="adamw").optimizer == later.optimizer == "adamw"


@pytest.mark.parametrize(
    ("options", "objective"),
    [
        ({"preset": "robust"}, "n-fgsm"),
        ({"preset": "robust", "eps": 0.3}, "pgd"),
        ({"preset": "robust", "norm": "l2", "eps": 1}, "n-fgsm"),
        ({"preset": "robust", "norm": "l2", "eps": 3}, "pgd"),
        ({"preset": "compress"}, "fgsm"),
        ({"preset": "compress", "eps": 0.1}, "n-fgsm"),
        ({"preset": "compress", "eps": 0.3}, "pgd"),
        ({"preset": "robust", "eps": 0.3, "adversarial": "n-fgsm"}, "n-fgsm"),
    ],
)
def test_a_preset_s_objective_suits_the_radius(options, objective):
    assert chosen(data.load("digits"), **options).adversarial == objective


@pytest.mark.parametrize("preset", [None, "compress", "robust", "paper"])
def test_no_default_mirrors_a_picture(preset):
    small = blank_dataset(classes=2)
    for dataset in (small, dataclasses.replace(small, train=small.train.take(np.zeros(10_000, int)))):
        assert chosen(dataset, False, preset=preset, model=default_model(dataset, preset)).augment in ("none", "shift")


def test_under_a_budget_no_default_follows_from_a_training_row():
    x, y = np.random.default_rng(0).normal(size=(40, 1)).astype(np.float32), np.arange(40) % 2
    public = data.Dataset(*[data.Split(x, y)] * 3, ("a", "b"), None)
    other = dataclasses.replace(public, train=data.Split(np.vstack([x[1:], np.float32([[1e4]])]), y))
    assert chosen(public, epsilon=1) == chosen(other, epsilon=1) and chosen(public).eps != chosen(other).eps


def test_explicit_options_win():
    config = chosen(preset="robust", adversarial="pgd", adversarial_steps=3, compression=0.5, eps_warmup=0.0)
    assert (config.adversarial, config.compression, config.eps_warmup, config.eps) == ("pgd", 0.5, 0, (8 / 255,))
    assert chosen(preset="compress", keep="best").monitor_examples == 512
    assert chosen(preset="compress", penalty="elle", eps=0.1).eps == (0.1,)


@pytest.mark.parametrize(
    ("given", "size"),
    [
        ({}, (0.9, None, None)),
        ({"rank": 8}, (None, 8, 0.1)),
        ({"tolerance": 0.2}, (None, 32, 0.2)),
        ({"method": "dense"}, (None, None, None)),
    ],
)
def test_any_other_way_to_set_the_size_replaces_the_preset_s(given, size):
    config = chosen(preset="compress", **given)
    assert (config.compression, config.rank, config.tolerance) == size and config.adversarial


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--epsilon 6", "--preset robust trains adversarially"),
        ("--eps 0.1 0.2", "--preset robust needs one radius"),
        ("--loss-exponent 0.5 --adversarial advmixup", "cannot go with --loss-exponent"),
        ("--loss-exponent 6", "must be at most 1"),
        ("--adversarial-steps 3", "got --adversarial n-fgsm"),
    ],
)
def test_a_conflict_names_its_cause(tmp_path, capsys, monkeypatch, options, message):
    monkeypatch.setattr("robustlr.cli._main.retain_freed_memory", lambda: None)
    assert main(["train", "--preset", "robust", *options.split(), "--out", str(tmp_path / "run")]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_robust_preset_learns_and_shrinks_its_capacities_as_soon_as_the_ranks_settle(tmp_path):
    config = training.Config(
        model=MODEL, preset="robust", start="scratch", compression=0.25, loss_exponent=0.6, epochs=2
    )
    config = dataclasses.replace(config, attack_examples=0, monitor_examples=0)
    report = training.train(config, tmp_path, progress=False)
    assert report["clean_accuracy"] > 0.7 and training.train(config, tmp_path, progress=False) == report
    with pytest.raises(ValueError, match="--optimizer was muon"):
        training.train(dataclasses.replace(config, optimizer="adamw"), tmp_path)
    first = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[0])
    assert first["capacities"] == first["ranks"]


@pytest.mark.slow
def test_a_preset_s_run_reaches_its_size_and_resumes_and_a_warm_start_keeps_that_size(tmp_path):
    config = training.Config(model=MODEL, preset="compress", compression=0.25, epochs=2, attack_examples=0)
    report = training.train(config, tmp_path, progress=False)
    assert report["compression"]["rate"] >= 0.25 and report["config"]["eps"] == [0.05]
    assert training.train(config, tmp_path, progress=False) == report
    warm = make_plan(training.Config(preset="robust", warm_start=tmp_path))
    assert warm.parameters(warm.layers()) == report["compression"]["parameters"] and warm.config.compression is None

import numpy as np
import pytest

from robustlr import training
from tests.helpers import assert_orthonormal

OPTIONS = {"model": "tests.training.user_models:stack", "epochs": 4, "attack_examples": 0}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "spread"),
    [
        ({"method": "full-rank", "beta": 0.1}, 1.5),
        ({"method": "cayley", "optimizer": "sgd"}, 1.01),
        ({"method": "condlr", "optimizer": "sgd", "band": 0.1, "compression": 0.2, "start": "scratch"}, 1.101),
        ({"method": "simultaneous", "beta": 0.01, "compression": 0.2}, np.inf),
    ],
    ids=lambda value: value["method"] if isinstance(value, dict) else "",
)
def test_a_baseline_learns_within_its_constraints(tmp_path, options, spread):
    config = training.Config(**OPTIONS | options)
    report = training.train(config, tmp_path, progress=False)
    values = report["layers"][1]["singular_values"]
    assert report["clean_accuracy"] > 0.85 and values[0] / np.median(values) < spread
    assert 0 <= report["compression"]["rate"] - options.get("compression", 0) < 0.02
    if config.compression:
        assert_orthonormal(training.load(tmp_path).params["<b>$x_$"]["kernel"])
    assert training.train(config, tmp_path, progress=False) == report


@pytest.mark.slow
def test_svd_prune_s_penalty_lets_it_survive_a_deep_cut_and_a_cut_that_hurts_is_told(tmp_path, capsys):
    options = OPTIONS | {"method": "svd-prune", "rank": 16, "compression": 0.3, "epochs": 15, "learning_rate": 0.02}
    weak = training.train(training.Config(**options, sparsity=0.0), tmp_path / "weak")
    assert f"to {weak['validation_accuracy']:.1%}. Raise --sparsity" in capsys.readouterr().err
    strong = training.train(training.Config(**options, sparsity=3.0), tmp_path / "strong")
    assert "Raise" not in capsys.readouterr().err and strong["clean_accuracy"] > max(0.85, weak["clean_accuracy"])
    assert 0 <= strong["compression"]["rate"] - options["compression"] < 0.02
    assert_orthonormal(training.load(tmp_path / "strong").params["<b>$x_$"]["kernel"])
    assert training.train(training.Config(**options, sparsity=3.0), tmp_path / "strong", progress=False) == strong


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "condlr"}, "Give --optimizer sgd"),
        ({"method": "simultaneous", "optimizer": "snopt"}, "takes --optimizer adamw, muon or sgd"),
        ({"method": "simultaneous", "tolerance": 0.1}, "--tolerance has no meaning"),
        ({"band": 0.1}, "--band has no meaning with --method robust-dlrt"),
    ],
)
def test_options_that_do_not_suit_the_method_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        training.Config(**options)


def test_a_dense_baseline_refuses_layers_under_a_scan(tmp_path):
    with pytest.raises(ValueError, match="'blocks/Dense_0/kernel', which a scan slices"):
        training.train(training.Config(model="tests.training.user_models:scanned", method="full-rank"), tmp_path)

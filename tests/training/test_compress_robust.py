"""`compress --eps`."""

import numpy as np
import pytest

from robustlr import attacks, data, training
from robustlr.reports import compression_summary
from tests.helpers import KEY
from tests.training.test_compress import HIDDEN, compress

DIGITS = data.load("digits")
SMALL = {"compression": 0.6, "recover_steps": 400}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    run = tmp_path_factory.mktemp("robust") / "dense"
    options = {"adversarial": "fgsm", "eps": 0.1, "monitor_examples": 0, "attack_examples": 0, "learning_rate": 0.01}
    training.train(training.Config(model=HIDDEN, method="dense", **options), run, progress=False)
    return run


def robust_accuracy(run):
    model, test = training.load(run), DIGITS.test
    result = attacks.pgd(KEY, model.apply_fn, model.params, test.inputs(), test.y, norm="linf", eps=0.1, loss="margin")
    return float(result.robust.mean())


def test_a_robust_run_stays_robust_unasked_and_the_report_says_how_far(dense, tmp_path):
    report = compress(tmp_path / "kept", model=dense, attack_examples=len(DIGITS.test), **SMALL)
    plain = compress(tmp_path / "plain", model=dense, eps=0, **SMALL)
    assert plain["under_attack"] is None and report["config"]["eps"] == [0.1]
    before, kept, lost = map(robust_accuracy, (dense, tmp_path / "kept", tmp_path / "plain"))
    assert kept > lost + 0.02 and kept > before - 0.05
    attacked = report["under_attack"]
    assert kept - 0.04 < attacked["small"] <= kept and before - 0.04 < attacked["dense"] <= before
    assert report["robust_accuracy"][-1]["accuracy"] == attacked["small"]
    assert "under APGD at Linf 0.1" in (tmp_path / "kept/report.html").read_text()
    worse = report | {"under_attack": attacked | {"small": attacked["dense"] - 0.06}}
    assert compression_summary(worse).startswith("This model has lost much")
    assert "A lower --eps" in compression_summary(worse)


def test_without_labels_the_dense_answers_stand_in(dense, tmp_path):
    np.savez(tmp_path / "bare.npz", x=DIGITS.train.x[:200])
    report = compress(tmp_path / "small", model=dense, data=tmp_path / "bare.npz", compression=0.3, recover_steps=0)
    assert report["robust_accuracy"] == [] and 0.5 < report["under_attack"]["dense"] < 1
    assert "Dense model's clean answer under APGD" in compression_summary(report)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"eps": (0.1, 0.2)}, "takes one --eps"), ({"eps": 8}, "--eps"), ({"norm": "l2"}, "Give --eps for --norm l2")],
)
def test_mistakes_are_refused(dense, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        compress(tmp_path / "out", model=dense, compression=0.5, **options)
    assert not (tmp_path / "out").exists()

import json

import numpy as np
import pytest

from robustlr.cli import main


def status(*arguments):
    try:
        return main(["train", "--out", "run", *arguments])
    except SystemExit as stop:
        return stop.code


def test_a_run_shows_its_progress_and_summary(tmp_path, capsys):
    assert status("--epochs", "1", "--norm", "l2", "--eps", "1", "8/255", "--attack-examples", "20") == 0
    out, err = capsys.readouterr()
    report = json.loads((tmp_path / "run/report.json").read_text())
    assert {(r["norm"], r["eps"], r["examples"]) for r in report["robust_accuracy"]} == {
        ("l2", e, 20) for e in (0, 8 / 255, 1)
    }
    assert f"{report['clean_accuracy']:.1%}" in out and "at 8/255" in out
    assert "Epoch 1/1: loss" in err and "ranks" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data absent.npz", "'absent.npz' does not exist"),
        ("--data cut.npz", "Cannot read 'cut.npz'"),
        ("--data uneven.npz", "got (9, 4) and (8,)"),
        ("--data nan.npz", "NaN"),
        ("--data table.npz --model cnn", "needs images"),
        ("--data table.npz --augment flip", "needs images"),
        ("--model resnet", "Did you mean"),
        ("--model absent.module:build", "cannot be imported"),
        ("--model tests.training.user_models:misshapen", "to logits (2, 10)"),
        ("--epochs 0", "--epochs must be at least 1, got 0"),
        ("--epochs many", "invalid int value"),
        ("--epoch 3", "unrecognized arguments"),
        ("--seed -1", "--seed must be at least 0"),
        ("--beta nan", "--beta must be at least 0 and finite"),
        ("--learning-rate 0", "--learning-rate must be above 0"),
        ("--compression 90", "--compression must be at least 0 and below 1"),
        ("--compression 0.99", "--compression must be at most 0.92"),
        ("--compression 0.9 --tolerance 0.1", "not both"),
        ("--method dense --rank 4", "--rank has no meaning"),
        ("--method dlrt --beta 0.1", "no regulariser"),
        ("--rank 500", "would not get smaller"),
        pytest.param("--batch-size 30", "multiple of the 4 devices", marks=pytest.mark.cpu),
        ("--batch-size 4000", "at most the 1,295 training examples"),
        ("--adversarial fgsm --eps -8/255", "--eps must be at least 0"),
        ("--eps 8/0", "a fraction such as 8/255"),
        ("--out .", "holds files that are not a run"),
        ("--out nan.npz", "is a file"),
        ("--out nan.npz/run", "cannot be written"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2_and_writes_nothing(tmp_path, capsys, arguments, message):
    x, y = np.ones((40, 4)), np.arange(40) % 2
    np.savez("table.npz", x=x, y=y)
    np.savez("uneven.npz", x=x[:9], y=y[:8])
    np.savez("nan.npz", x=x * np.nan, y=y)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "table.npz").read_bytes()[:300])
    assert status(*arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("robustlr: error: ") and message in line
    assert not (tmp_path / "run").exists()

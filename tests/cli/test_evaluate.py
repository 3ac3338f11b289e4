"""`robustlr evaluate`, on a run folder that was stored in format 1 before the command existed."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from robustlr import data, training
from robustlr.cli import main
from robustlr.reports import interval
from tests.helpers import ROOT
from tests.training import user_models


@pytest.fixture(autouse=True)
def runs(in_a_scratch_folder):
    for name in ("runs/a", "runs/<b>"):
        shutil.copytree(ROOT / "tests/stored/run-1", name)


def status(arguments):
    try:
        return main(["evaluate", *arguments.split()])
    except SystemExit as stop:
        return stop.code


def report(run="runs/a"):
    return json.loads(Path(run, "report.json").read_text())


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.slow
def test_autoattack_is_added_to_the_report_and_not_repeated(capsys):
    before = report()
    assert status("runs/a --limit 40") == 0
    out, err = capsys.readouterr()
    *old, row = report()["robust_accuracy"]
    assert report() | {"robust_accuracy": old} == before
    assert [row[key] for key in ("attack", "norm", "eps", "examples")] == ["autoattack", "linf", 0.05, 40]
    assert [stage["name"] for stage in row["stages"]] == ["clean", "apgd-ce", "apgd-t", "fab-t", "square"]
    assert row["interval"][0] < row["accuracy"] == row["stages"][-1]["accuracy"] < row["stages"][0]["accuracy"]
    assert (
        "the attacks take about" in err and "FAB-T" in err and "AutoAttack" in out and f"{row['accuracy']:.1%}" in out
    )
    page = Path("runs/a/report.html").read_text()
    assert all(part in page for part in ("AutoAttack at Linf 0.05", "APGD-T", "data:image/png", "Learning curve"))

    test = data.load("digits").test
    test = test.take(np.random.default_rng(0).permutation(len(test))[:40])
    points = np.load(Path("runs/a", row["folder"], "points.npy"))
    points = np.where(points.any((1, 2, 3), keepdims=True), points, test.x)
    assert np.mean(training.load("runs/a")(points).argmax(-1) == test.y) == pytest.approx(row["accuracy"])

    after = files()
    assert status("runs/a --limit 40") == 0
    assert capsys.readouterr() == (out, "") and files() == after


@pytest.mark.slow
def test_runs_are_set_side_by_side_and_quick_is_never_called_autoattack(capsys):
    assert status("runs/a runs/<b> --ensemble quick --norm l2 --eps 0.25 0 1/2 --limit 8") == 0
    out, err = capsys.readouterr()
    page = Path("runs/comparison.html").read_text()
    assert "runs/&lt;b&gt;" in page and "<b>" not in page and "L2 0.5" in page and "runs/<b>  robust-dlrt" in out
    rows = report("runs/<b>")["robust_accuracy"][-3:]
    assert [(row["attack"], row["eps"]) for row in rows] == [("quick", 0), ("quick", 0.25), ("quick", 0.5)]
    assert rows[0]["accuracy"] == rows[0]["stages"][0]["accuracy"] > rows[2]["accuracy"]
    texts = out, err, page, json.dumps(report()), Path("runs/a/report.html").read_text()
    assert not any("autoattack" in text.lower() for text in texts)

    whole = report()["robust_accuracy"]  # Training again rebuilds a lost report with its evaluations.
    Path("runs/a/report.json").unlink()
    assert (
        training.train(training.Config(**report("runs/<b>")["config"]), "runs/a", progress=False)["robust_accuracy"][
            -3:
        ]
        == whole[-3:]
    )


@pytest.mark.slow
def test_a_figure_is_not_reused_for_a_model_whose_code_has_changed(monkeypatch):
    options = {"eps": np.linspace(0, 0.5, 3)[1:2], "norm": "l2", "ensemble": "quick", "limit": 8, "progress": False}
    training.evaluate_runs("runs/a", **options)
    monkeypatch.setattr(user_models.nn, "relu", user_models.nn.gelu)
    with pytest.raises(ValueError, match="another model"):
        training.evaluate_runs("runs/a", **options)


@pytest.mark.slow
def test_a_private_run_s_folder_gets_no_picture_and_no_point():
    config = training.Config(model="convnet", width=0.25, method="dense", epsilon=8, accountant="rdp", epochs=2)
    training.train(dataclasses.replace(config, attack_examples=0), "private", progress=False)
    ((row,),) = training.evaluate_runs("private", eps=0.5, ensemble="quick", limit=40, progress=False)
    assert row["accuracy"] < row["stages"][0]["accuracy"]
    assert {path.name for path in Path("private", row["folder"]).glob("[!.]*")} == {"progress.npz", "result.json"}
    assert "image/png" not in Path("private/report.html").read_text()


def test_intervals_are_wilson_s():
    from scipy.stats import binomtest

    for correct in (0, 17, 40):
        expected = binomtest(correct, 40).proportion_ci(method="wilson")
        assert interval(correct / 40, 40) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: RUN"),
        ("runs/a absent", "'absent' is not a run folder"),
        ("runs", "'runs' is not a run folder"),
        ("runs/a --eps 8", "did you mean 8/255?"),
        ("runs/a --eps -1", "--eps must be at least 0"),
        ("runs/a --limit 0", "--limit must be at least 1"),
        ("runs/a --batch-size 0", "--batch-size must be at least 1"),
        ("runs/a --norm l1", "invalid choice"),
        ("runs/a --data moved.npz", "Say where it is with --data"),
        ("runs/a --data other.npz", "is not the data that 'runs/a' was trained on"),
        ("runs/a runs/<b> --out runs/a/report.json", "is not a comparison"),
        ("runs/a runs/<b> --out absent/page.html", "cannot be written"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2_and_writes_nothing(capsys, arguments, message):
    np.savez("other.npz", x=np.ones((40, 4)), y=np.arange(40) % 2)
    before = files()
    assert status(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("robustlr: error: ") and message in line and files() == before

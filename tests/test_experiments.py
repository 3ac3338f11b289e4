import csv
import json
import re

from experiments import summarize
from experiments.speed import wide_layer
from experiments.tables import write_table


def test_text_stays_text_in_every_format(tmp_path):
    markdown = write_table(tmp_path / "t", ["name"], [["=1|<b>"], ["50% a_b\\"], ["-3"]])
    assert r"| =1\|\<b> |" in markdown
    assert list(csv.reader((tmp_path / "t.csv").read_text().splitlines()))[1:] == [["'=1|<b>"], ["50% a_b\\"], ["-3"]]
    assert r"50\% a\_b\textbackslash{}" in (tmp_path / "t.tex").read_text()


def test_runs_that_differ_only_in_seed_share_a_row(tmp_path, capsys):
    for seed, (method, accuracy) in enumerate([("dlrt", 0.8), ("dlrt", 0.9), ("dense", 0.7)]):
        report = {
            "config": {
                "data": "a/set.npz",
                "model": "cnn",
                "method": method,
                "epochs": 1,
                "seed": seed,
                "norm": "linf",
            },
            "clean_accuracy": accuracy,
            "robust_accuracy": [{"attack": "pgd", "eps": 1 / 255, "accuracy": 0.5}],
            "compression": {"parameters": 1000, "rate": 0.5},
            "training_seconds": 60,
        }
        (tmp_path / str(seed)).mkdir()
        (tmp_path / str(seed) / "report.json").write_text(json.dumps(report))
    summarize.main([*(str(tmp_path / str(seed)) for seed in range(3)), "--out", str(tmp_path / "table")])
    first, second = capsys.readouterr().out.splitlines()[2:4]
    assert "| 0, 1 | 85.0 ± 7.1 |" in first and "50.0 ± 0.0 at Linf 1/255" in first and "| 2 | 70.0 |" in second


def test_the_wide_layer_learns(capsys):
    wide_layer.main(["--scale", "smoke"])
    before, after = map(float, re.search(r"loss (\S+) to (\S+)", capsys.readouterr().out).groups())
    assert after < 0.5 * before

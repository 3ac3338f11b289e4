"""Sets finished runs side by side, with the mean and standard deviation over those that differ only in seed.

python -m experiments.summarize runs/* --out runs/summary
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from experiments.harness.tables import column, mean_count, mean_minutes, percentages, write_table
from robustlr.reports import attack_label, threat

HEADER = ["Data", "Model", "Method", "Epochs", "Seeds", "Test accuracy %", "Parameters", "Removed %"]
HEADER += ["Accuracy under attack %", "Minutes"]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("runs", nargs="+", type=Path, help="run folders")
    parser.add_argument("--out", type=Path, required=True, help="the table's path, without an extension")
    arguments = parser.parse_args(argv)
    groups: dict[str, list[dict[str, Any]]] = {}
    for run in arguments.runs:
        if not (run / "report.json").is_file():
            parser.error(f"{run} is not a finished run: it has no report.json")
        report = json.loads((run / "report.json").read_text(encoding="utf-8"))
        attacks = [row["attack"] for row in _attacked(report)]
        groups.setdefault(json.dumps([report["config"] | {"seed": None}, attacks]), []).append(report)
    print(write_table(arguments.out, HEADER, [_row(reports) for reports in groups.values()]))


def _attacked(report: dict[str, Any]) -> list[dict[str, Any]]:
    return [row for row in report["robust_accuracy"] if row["attack"] in ("apgd", "pgd") and row["eps"]]


def _row(reports: list[dict[str, Any]]) -> list[str]:
    config, seconds = reports[0]["config"], column(reports, "training_seconds")
    robust = [
        f"{percentages([row['accuracy'] for row in rows])} at {threat(rows[0])} by {attack_label(rows[0]['attack'])}"
        for rows in zip(*map(_attacked, reports), strict=True)
    ]
    return [
        Path(config["data"]).stem,
        config["model"],
        config["method"],
        str(config["epochs"]),
        ", ".join(str(report["config"]["seed"]) for report in reports),
        percentages(column(reports, "clean_accuracy")),
        mean_count(column(reports, "compression", "parameters")),
        percentages(column(reports, "compression", "rate")),
        "; ".join(robust),
        "" if None in seconds else mean_minutes(seconds),  # A private run records no times.
    ]


if __name__ == "__main__":
    main()

"""Sets evaluated runs side by side in a table, with remarks and warnings."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from robustlr.reports._notation import ATTACK_NAMES, figure, threat


class ComparedRun(NamedTuple):
    """A run's name, its report.json, the digest of its data, and its evaluation at each radius."""

    name: str
    report: dict[str, Any]
    data_digest: str
    rows: list[dict[str, Any]]


def comparison_summary(runs: Sequence[ComparedRun]) -> str:
    rows = table(runs)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*remarks(runs), *lines, *(f"Warning: {w}" for w in warnings(runs))])


def table(runs: Sequence[ComparedRun]) -> list[list[str]]:
    """Returns the header, and then a row for each run."""
    cells = [["Run", "Method", "Parameters", "Examples", "Clean", *map(threat, runs[0].rows)]]
    for name, report, _, rows in runs:
        examples = rows[0]["examples"]
        facts = (
            name,
            report["config"].get("method", "compress"),
            f"{report['compression']['parameters']:,}",
            f"{examples:,}",
        )
        robust = (figure(row["accuracy"], examples) for row in rows)
        cells.append([*facts, f"{rows[0]['stages'][0]['accuracy']:.1%}", *robust])
    return cells


def remarks(runs: Sequence[ComparedRun]) -> list[str]:
    attacks = " and ".join(dict.fromkeys(ATTACK_NAMES[run.rows[0]["attack"]] for run in runs))
    sentences = [f"Accuracy under {attacks}: upper bounds, with 95% intervals."]
    if len({run.data_digest for run in runs}) > 1:
        sentences.append("The runs' data or splits differ, so their test examples may differ too.")
    return sentences


def warnings(runs: Sequence[ComparedRun]) -> list[str]:
    found = (f"{run.name}: {finding['message']}" for run in runs for row in run.rows for finding in row["warnings"])
    return list(dict.fromkeys(found))

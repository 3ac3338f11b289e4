"""Evaluated runs side by side, for the terminal and as a page."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from robustlr.reports import _html, _plots
from robustlr.reports._wording import ATTACK_NAMES, figure, threat


class ComparedRun(NamedTuple):
    """A run's name, its report.json, the digest of its data, and its evaluation at each radius."""

    name: str
    report: dict[str, Any]
    data_digest: str
    rows: list[dict[str, Any]]


def comparison_summary(runs: Sequence[ComparedRun]) -> str:
    table = _table(runs)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    return "\n".join([*_remarks(runs), *lines, *(f"Warning: {w}" for w in _warnings(runs))])


def comparison_page(runs: Sequence[ComparedRun]) -> str:
    header, *rows = _table(runs)
    names, evaluations = [run.name for run in runs], [run.rows for run in runs]
    sizes = [run.report["compression"]["parameters"] for run in runs]
    sections = [
        f"<p>{' '.join(_remarks(runs))}</p>",
        _html.table(header, rows),
        *map(_html.warning, _warnings(runs)),
        "<h2>Accuracy against radius and size</h2>",
        _html.row(
            [
                _html.plot("Accuracy against radius", _plots.radius_by_run, names, evaluations),
                _html.plot(
                    "Accuracy against size", _plots.size_by_run, names, sizes, [rows[-1] for rows in evaluations]
                ),
            ]
        ),
    ]
    return _html.page(_TITLE, sections)


_TITLE = "Runs side by side"


def _table(runs: Sequence[ComparedRun]) -> list[list[str]]:
    table = [["Run", "Method", "Parameters", "Examples", "Clean", *map(threat, runs[0].rows)]]
    for name, report, _, rows in runs:
        examples = rows[0]["examples"]
        facts = name, report["config"]["method"], f"{report['compression']['parameters']:,}", f"{examples:,}"
        robust = (figure(row["accuracy"], examples) for row in rows)
        table.append([*facts, f"{rows[0]['stages'][0]['accuracy']:.1%}", *robust])
    return table


def _remarks(runs: Sequence[ComparedRun]) -> list[str]:
    attacks = " and ".join(dict.fromkeys(ATTACK_NAMES[run.rows[0]["attack"]] for run in runs))
    remarks = [f"Accuracy under {attacks}: upper bounds, with 95% intervals."]
    if len({run.data_digest for run in runs}) > 1:
        remarks.append("The runs' data or splits differ, so their test examples may differ too.")
    return remarks


def _warnings(runs: Sequence[ComparedRun]) -> list[str]:
    found = (f"{run.name}: {finding['message']}" for run in runs for row in run.rows for finding in row["warnings"])
    return list(dict.fromkeys(found))


def is_comparison_page(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(1000).decode(errors="replace")
    return _html.GENERATOR in head and f"<title>{_TITLE}</title>" in head

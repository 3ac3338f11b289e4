"""Evaluated runs side by side, for the terminal and as a page."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from robustlr.data._bucket import in_bucket
from robustlr.training import _html, _plots
from robustlr.training._folder import RunFolder, write_whole
from robustlr.training._wording import ATTACK_NAMES, figure, threat

Evaluations = Sequence[list[dict[str, Any]]]  # For each run, a row for each radius.


def check_writable(path: Path) -> None:
    """Refuses a path whose folder is missing, or that holds anything but an earlier comparison."""
    if not (in_bucket(path) or (os.access(path.parent, os.W_OK) and path.parent.is_dir())):
        raise ValueError(f"--out {str(path)!r} cannot be written. Choose a file in a folder that exists.")
    if path.exists() and not (path.is_file() and _is_comparison(path)):
        raise ValueError(f"--out {str(path)!r} exists, and is not a comparison of runs. Choose another.")


def as_text(runs: Sequence[str], evaluations: Evaluations) -> str:
    table = _table(runs, evaluations)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    return "\n".join([*_remarks(runs, evaluations), *lines, *(f"Warning: {w}" for w in _warnings(runs, evaluations))])


def write_page(path: Path, runs: Sequence[str], evaluations: Evaluations) -> None:
    header, *rows = _table(runs, evaluations)
    sizes = [_read(run, "report.json")["compression"]["parameters"] for run in runs]
    sections = [
        f"<p>{' '.join(_remarks(runs, evaluations))}</p>",
        _html.table(header, rows),
        *map(_html.warning, _warnings(runs, evaluations)),
        "<h2>Accuracy against radius and size</h2>",
        _html.row(
            [
                _html.plot("Accuracy against radius", _plots.radius_by_run, runs, evaluations),
                _html.plot(
                    "Accuracy against size", _plots.size_by_run, runs, sizes, [rows[-1] for rows in evaluations]
                ),
            ]
        ),
    ]
    write_whole(path, _html.page(_TITLE, sections).encode())


_TITLE = "Runs side by side"


def _table(runs: Sequence[str], evaluations: Evaluations) -> list[list[str]]:
    table = [["Run", "Method", "Parameters", "Examples", "Clean", *map(threat, evaluations[0])]]
    for run, rows in zip(runs, evaluations, strict=True):
        report, examples = _read(run, "report.json"), rows[0]["examples"]
        facts = run, report["config"]["method"], f"{report['compression']['parameters']:,}", f"{examples:,}"
        robust = (figure(row["accuracy"], examples) for row in rows)
        table.append([*facts, f"{rows[0]['stages'][0]['accuracy']:.1%}", *robust])
    return table


def _remarks(runs: Sequence[str], evaluations: Evaluations) -> list[str]:
    attacks = " and ".join(dict.fromkeys(ATTACK_NAMES[rows[0]["attack"]] for rows in evaluations))
    remarks = [f"Accuracy under {attacks}: upper bounds, with 95% intervals."]
    if len({_read(run, "run.json")["data"]["sha256"] for run in runs}) > 1:
        remarks.append("The runs' data or splits differ, so their test examples may differ too.")
    return remarks


def _warnings(runs: Sequence[str], evaluations: Evaluations) -> list[str]:
    found = (
        f"{run}: {finding['message']}"
        for run, rows in zip(runs, evaluations, strict=True)
        for row in rows
        for finding in row["warnings"]
    )
    return list(dict.fromkeys(found))


def _read(run: str, name: str) -> Any:
    return RunFolder(run).read_json(name)


def _is_comparison(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(1000).decode(errors="replace")
    return _html.GENERATOR in head and f"<title>{_TITLE}</title>" in head

"""Evaluates runs and sets them side by side."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from robustlr.evaluation._evaluate_runs import evaluate_runs
from robustlr.reports import ComparedRun, comparison_page, comparison_summary, is_comparison_page
from robustlr.runtime import as_path, in_bucket
from robustlr.store import RunFolder, write_whole


def compare_runs(runs: Sequence[str], out: str | None = None, **options: Any) -> str:
    """Calls `evaluate_runs` with `options`, and returns the table for the terminal. Several runs get a page too."""
    page = None
    if out or (len(runs) > 1 and as_path(runs[0]).is_dir()):
        above = as_path(runs[0]).parent if in_bucket(runs[0]) else Path(os.path.normpath(Path(runs[0], os.pardir)))
        page = as_path(out) if out else above / "comparison.html"
        _check_writable(page)
    compared = list(map(_compared, runs, evaluate_runs(runs, **options)))
    if page:
        write_whole(page, comparison_page(compared).encode())
    return f"{comparison_summary(compared)}\nReport: {page or os.path.join(runs[0], 'report.html')}"


def _compared(name: str, rows: list[dict[str, Any]]) -> ComparedRun:
    report, description = (RunFolder(name).read_json(file) or {} for file in ("report.json", "run.json"))
    return ComparedRun(name, report, description["data"]["sha256"], rows)


def _check_writable(path: Path) -> None:
    """Refuses a path whose folder is missing, or that holds anything but an earlier comparison."""
    if not (in_bucket(path) or (os.access(path.parent, os.W_OK) and path.parent.is_dir())):
        raise ValueError(f"--out {str(path)!r} cannot be written. Choose a file in a folder that exists.")
    if path.exists() and not (path.is_file() and is_comparison_page(path)):
        raise ValueError(f"--out {str(path)!r} exists, and is not a comparison of runs. Choose another.")

"""Fills the templates of the pages. A page stands alone: it has no scripts, and no links to anything outside it."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from robustlr.options import flag
from robustlr.reports import (
    _comparison,
    _compression,
    _compression_plots,
    _federation_plots,
    _findings,
    _monitor_plots,
    _notation,
    _plots,
    _sites,
)
from robustlr.reports._comparison import ComparedRun
from robustlr.reports._plots import Rows

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("robustlr.reports"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.globals.update(
    notation=_notation,
    findings=_findings,
    comparison=_comparison,
    compression=_compression,
    compression_plots=_compression_plots,
    plots=_plots,
    monitor_plots=_monitor_plots,
    federation_plots=_federation_plots,
    sites=_sites,
)
_TEMPLATES.filters.update(
    percent="{:.1%}".format,
    thousands="{:,}".format,
    base64=lambda content: base64.b64encode(content).decode(),
    attack_label=_notation.attack_label,
    budget=_notation.budget,
    flag=flag,
    radius=_notation.radius,
    stage_name=_notation.stage_name,
)

# Every comparison that was ever written has both of these in its first 1,000 bytes.
_COMPARISON_MARKS = b'<meta name="generator" content="robustlr">', b"<title>Runs side by side</title>"


def training_page(report: dict[str, Any], history: Rows, pictures: Mapping[str, bytes]) -> str:
    """Returns a training run's report.html. `pictures` maps an evaluation's `folder` to its PNG, if it has one."""
    return _TEMPLATES.get_template("training.html").render(report=report, history=history, pictures=pictures)


def compression_page(report: dict[str, Any], history: Rows, pictures: Mapping[str, bytes]) -> str:
    """Returns the report.html of a run of `compress`."""
    return _TEMPLATES.get_template("compression.html").render(report=report, history=history, pictures=pictures)


def federation_page(report: dict[str, Any], history: Rows) -> str:
    """Returns a federated run's report.html."""
    return _TEMPLATES.get_template("federation.html").render(report=report, history=history)


def comparison_page(runs: Sequence[ComparedRun]) -> str:
    """Returns a page with the runs side by side."""
    return _TEMPLATES.get_template("comparison.html").render(runs=runs)


def is_comparison_page(path: Path) -> bool:
    """Says whether `comparison_page` wrote this file, in which case it may be overwritten."""
    with path.open("rb") as file:
        head = file.read(1000)
    return all(mark in head for mark in _COMPARISON_MARKS)

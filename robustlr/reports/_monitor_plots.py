"""The plots of the course of adversarial training."""

import itertools
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter, PercentFormatter

from robustlr.reports._findings import robust_figure
from robustlr.reports._notation import attack_label
from robustlr.reports._plots import Rows, by_epoch

_SHADES = {"overfitted": ("catastrophic overfitting", "#d62728"), "collapsed": ("collapse to one class", "#555555")}


def accuracies(axes: Axes, history: Rows, summary: dict[str, Any]) -> None:
    _line(axes, history, "clean", "clean")
    _line(axes, history, "fgsm", attack_label("fgsm"))
    for attack, rows in itertools.groupby(history, lambda row: row["checkup"]["attack"]):
        _line(axes, list(rows), "pgd", attack_label(attack))
    kept = next(row for row in history if row["epoch"] == summary["kept_epoch"])
    axes.plot(kept["epoch"], robust_figure(kept), "k*", markersize=11, label="kept")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylim(0, 1.02)
    _finish(axes, history, f"{summary['split']} accuracy")


def linearity(axes: Axes, history: Rows) -> None:
    _line(axes, history, "linearity_error", "E")
    _logarithmic(axes, [row["checkup"]["linearity_error"] for row in history])
    _finish(axes, history, "local linearity error")


def alignment(axes: Axes, history: Rows) -> None:
    _line(axes, history, "alignment", "gradient alignment")
    _line(axes, history, "commonest_answer", "share of the commonest answer")
    axes.set_ylim(top=1.02)
    _finish(axes, history, "")


def penalty_weight(axes: Axes, history: Rows) -> None:
    weights = [row["penalty_weight"] for row in history]
    axes.plot([row["epoch"] for row in history], weights, marker=".", label="mean over the epoch")
    _logarithmic(axes, weights)
    _finish(axes, history, "the penalty's weight")


def _line(axes: Axes, history: Rows, name: str, label: str) -> None:
    axes.plot([row["epoch"] for row in history], [row["checkup"][name] for row in history], marker=".", label=label)


def _logarithmic(axes: Axes, values: list[float | None]) -> None:
    """Uses a log scale if the values span a decade. Its labels are plain, as the plots' style parses no formulas."""
    positive = [value for value in values if value]
    if positive and max(positive) > 10 * min(positive):
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter("{x:g}")


def _finish(axes: Axes, history: Rows, label: str) -> None:
    for verdict, (meaning, colour) in _SHADES.items():
        for count, epoch in enumerate(row["epoch"] for row in history if row["checkup"]["verdict"] == verdict):
            axes.axvspan(epoch - 0.5, epoch + 0.5, color=colour, alpha=0.15, lw=0, label=None if count else meaning)
    by_epoch(axes, label)
    axes.legend(fontsize=8)

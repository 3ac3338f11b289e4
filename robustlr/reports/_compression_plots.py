"""The plots of a compressed model."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter, PercentFormatter

from robustlr.reports._compression import quality
from robustlr.reports._plots import Rows


def quality_by_size(axes: Axes, report: dict[str, Any], history: Rows) -> None:
    key, name = quality(report["curve"][0])
    rows = sorted((row for row in report["curve"] if row[key] is not None), key=lambda row: row["parameters"])
    sizes = [row["parameters"] for row in rows]
    axes.plot(sizes, [row[key] for row in rows], marker="o", label="before recovery")
    if report["recovery"]["steps"] and history:
        point = report["curve"][0]["parameters"], history[-1]["validation"][key]
        axes.plot(*point, "*", markersize=13, label="this model, recovered")
    dense = report["compression"]["dense_parameters"], report["dense_validation"][key]
    axes.plot(*dense, "s", color="0.3", label="dense")
    axes.set(xscale="log", xlabel="parameters")
    axes.set_xticks(sorted({*sizes, dense[0]}))
    axes.xaxis.set_major_formatter(EngFormatter(sep="", places=1))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.tick_params("x", labelrotation=30)
    _label(axes, key, name)
    axes.legend()


def recovery(axes: Axes, report: dict[str, Any], history: Rows) -> None:
    figures = [report["curve"][0], *(row["validation"] for row in history)]
    values = np.array([each["divergence"] for each in figures], float)
    axes.plot([0, *(row["step"] for row in history)], values, marker=".")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="step", ylabel="validation divergence from dense")
    axes.set_ylim(bottom=0)


def kept_shares(axes: Axes, layers: Rows) -> None:
    shares = [layer["parameters"] / layer["dense_parameters"] for layer in layers if layer["dense_parameters"]]
    axes.bar(np.arange(1, len(shares) + 1), shares)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="kernel, in the order of use", ylabel="parameters kept")


def _label(axes: Axes, key: str, name: str) -> None:
    axes.set_ylabel(f"validation {name.split(' with ')[0].split(' over ')[0]}")
    if key in ("clean_accuracy", "agreement"):
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    elif key == "perplexity":
        axes.set_yscale("log")

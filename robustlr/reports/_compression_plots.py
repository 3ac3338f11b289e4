"""The plots of a compressed model."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, LogFormatter, MaxNLocator, NullFormatter, PercentFormatter

from robustlr.reports._compression import quality
from robustlr.reports._plots import Rows


def quality_by_size(axes: Axes, report: dict[str, Any], history: Rows) -> None:
    size, validation = report["compression"], report["validation"]
    key, name = quality(validation["dense"])
    rows = [row for row in report["curve"] if row[key] is not None]
    sizes = [row["parameters"] for row in rows]
    axes.plot(sizes, [row[key] for row in rows], marker=".", label="before fit and recovery")
    own = history[-1]["validation"] if report["recovery"]["steps"] and history else validation["start"]
    axes.plot(size["parameters"], np.array(own[key], float), "*", markersize=13, label="this model, in floats")
    axes.plot(size["dense_parameters"], validation["dense"][key], "s", color="0.3", label="dense")
    axes.set(xscale="log", xlabel="parameters")
    axes.set_xticks(sorted({*sizes, size["dense_parameters"]}))
    axes.xaxis.set_major_formatter(lambda size, _: EngFormatter(sep="")(float(f"{size:.3g}")))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.tick_params("x", labelrotation=30)
    _label(axes, key, name)
    axes.legend()


def recovery(axes: Axes, report: dict[str, Any], history: Rows) -> None:
    figures = [report["validation"]["start"], *(row["validation"] for row in history)]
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
    axes.set(xlabel="kernel, by its number in the table", ylabel="parameters kept", ylim=(0, 1.02))


def _label(axes: Axes, key: str, name: str) -> None:
    axes.set_ylabel("validation divergence from dense" if key == "divergence" else f"validation {name.split()[0]}")
    if key in ("clean_accuracy", "agreement"):
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    elif key == "perplexity":
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(LogFormatter())
        axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))

"""The studies' figures."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from experiments.records import Record


def robust_against_clean(path: Path, groups: dict[str, list[Record]], eps: float, *, weak: bool) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for arm, records in groups.items():
        points = 100 * np.array([(record["clean_accuracy"], record["attacks"][0]["worst_case"]) for record in records])
        (clean, robust), spread = points.mean(0), points.std(0, ddof=min(1, len(points) - 1))
        axes.errorbar(clean, robust, xerr=spread[0], yerr=spread[1], marker="o", elinewidth=0.7, label=arm)
    attack = "PGD-20 (diagnostic)" if weak else "every attack"
    axes.set(xlabel="clean accuracy, %", ylabel=f"accuracy under {attack} at Linf {eps:.3g}, %")
    _save(path, figure, axes)


def losses(path: Path, groups: dict[str, list[Record]], target: float) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for arm, records in groups.items():
        curves = np.array([record["losses"] for record in records])
        epochs = np.arange(curves.shape[1]) + 1
        axes.plot(epochs, np.median(curves, 0), label=arm)
        axes.fill_between(epochs, curves.min(0), curves.max(0), alpha=0.15)
    axes.axhline(target, color="grey", linestyle=":")
    axes.set(xlabel="epoch", ylabel="training loss: median and range over seeds", yscale="log")
    _save(path, figure, axes)


def _save(path: Path, figure: Figure, axes: Any) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside right upper")
    figure.savefig(path, dpi=90)

"""The setup and the marks that the figures share."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

OURS, PEERS = "#2a6fbb", "#9aa3b0"


def panels(
    columns: int = 1, rows: int = 1, *, size: tuple[float, float] | None = None, sharey: bool = False
) -> tuple[Figure, list[Axes]]:
    """A figure and its panels, row by row. The default size in inches has room for a legend."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=size or (3 + 4 * columns, 0.8 + 3 * rows), layout="constrained")
    figure.subplots(rows, columns, sharey=sharey)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.set_axisbelow(True)
    return figure, figure.axes


def band(axes: Axes, x: Sequence[float], curves: Any, centre: Any = np.mean, **style: Any) -> None:
    """The `centre` of several curves as a line, and their range as a shade."""
    (line,) = axes.plot(x, centre(curves, 0), **style)
    axes.fill_between(x, np.min(curves, 0), np.max(curves, 0), color=line.get_color(), alpha=0.15)


def save(figure: Figure, path: Path) -> None:
    """Writes it, with one legend for the labels of all its panels."""
    marks: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        marks |= dict(zip(labels, handles, strict=True))
    if marks:
        figure.legend(list(marks.values()), list(marks), loc="outside right upper", frameon=False, fontsize=9)
    figure.savefig(path, dpi=90)

"""What the studies' figures share."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure


def panels(count: int) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(2.6 + 3.8 * count, 3.6), layout="constrained")
    row = list(figure.subplots(1, count, squeeze=False)[0])
    for axes in row:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return figure, row


def bounds(axes: Axes, floor: float, constant: float) -> None:
    axes.axhline(floor, color="black", ls="--", lw=1, label="least possible risk")
    axes.axhline(constant, color="black", ls=":", lw=1, label="best constant")


def with_legend(figure: Figure) -> Figure:
    lines: dict[str, Any] = {}
    for axes in figure.axes:
        lines |= dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
    figure.legend(list(lines.values()), list(lines), loc="outside right upper", frameon=False, fontsize=9)
    return figure

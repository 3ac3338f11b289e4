"""Draws a plot as SVG, and holds the plots of training, spectra and robustness."""

import io
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from robustlr.reports._notation import NORM_NAMES, attack_label, interval, radius, threat

Rows = list[dict[str, Any]]

_MOST_NAMED_LAYERS = 8
_STYLE: Any = {
    "text.parse_math": False,  # Layer names are the user's text.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "font.size": 10,
    "svg.hashsalt": "robustlr",
}


def svg(draw: Callable[..., None], *args: Any) -> bytes:
    """Calls `draw(axes, *args)` on a new figure, and returns that figure."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(5.2, 3.4), layout="constrained")
        draw(figure.subplots(), *args)
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()


def learning_curve(axes: Axes, history: Rows, measure: str, objective: str | None) -> None:
    training = f"training, {objective}" if objective else "training"
    for label, key in ((training, measure), ("validation", f"validation_{measure}")):
        if rows := [row for row in history if row[key] is not None]:
            axes.plot([row["epoch"] for row in rows], [row[key] for row in rows], marker=".", label=label)
    if measure == "accuracy":
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    by_epoch(axes, measure)
    if axes.lines:
        axes.legend()


def ranks(axes: Axes, history: Rows, layers: Rows) -> None:
    epochs = [row["epoch"] for row in history]
    lines = {layer["path"]: (epochs, [np.mean(row["ranks"][layer["path"]]) for row in history]) for layer in layers}
    _per_layer(axes, lines)
    by_epoch(axes, "rank (mean of both sides)")
    axes.set_ylim(bottom=0)


def size(axes: Axes, history: Rows) -> None:
    axes.plot([row["epoch"] for row in history], [row["parameters"] for row in history], marker=".")
    axes.yaxis.set_major_formatter("{x:,.0f}")
    by_epoch(axes, "parameters")
    axes.set_ylim(0, 1.05 * max(row["parameters"] for row in history))


def spectra(axes: Axes, layers: Rows) -> None:
    spectra = {layer["path"]: np.array(layer["singular_values"]) for layer in layers}
    _per_layer(axes, {path: (np.arange(1, len(s) + 1), s / (s[0] or 1)) for path, s in spectra.items()})
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="index", ylabel="singular value / largest", ylim=(0, 1.05))


def robustness(axes: Axes, rows: Rows) -> None:
    for attack in dict.fromkeys(row["attack"] for row in rows):
        own = [row for row in rows if row["attack"] == attack]
        counts = " or ".join(f"{count:,}" for count in sorted({row["examples"] for row in own}))
        _curve(axes, own, f"{attack_label(attack)}, {counts} examples")
    _by_radius(axes, rows)
    axes.legend()


def radius_by_run(axes: Axes, runs: Sequence[str], evaluations: Sequence[Rows]) -> None:
    lines = [_curve(axes, rows, "") for rows in evaluations]
    _by_radius(axes, evaluations[0])
    axes.legend(lines, [run[-30:] for run in runs], fontsize=8)


def size_by_run(axes: Axes, runs: Sequence[str], sizes: Sequence[int], rows: Rows) -> None:
    points = [_with_intervals(axes, [size], [row]) for size, row in zip(sizes, rows, strict=True)]
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="parameters", ylabel=f"accuracy at {threat(rows[0])}", xlim=(0, 1.1 * max(sizes)), ylim=(0, 1.02))
    axes.legend(points, [run[-30:] for run in runs], fontsize=8)


def _curve(axes: Axes, rows: Rows, label: str) -> Any:
    """Draws one attack from radius 0 on. Of several figures at one radius, it takes that on the most examples."""
    rows = sorted(rows, key=lambda row: row["examples"])
    clean = [row | {"eps": 0.0, "accuracy": row["stages"][0]["accuracy"]} for row in rows if "stages" in row]
    by_radius = dict(sorted({row["eps"]: row for row in clean + rows}.items()))
    # Two points say nothing about the radii between them, so a lone radius is not joined to the clean figure.
    line = "none" if clean and len(by_radius) < 3 else "-"
    return _with_intervals(axes, list(by_radius), list(by_radius.values()), label=label, linestyle=line)


def _with_intervals(axes: Axes, positions: Sequence[float], rows: Rows, **style: Any) -> Any:
    accuracies = np.array([row["accuracy"] for row in rows])
    ends = np.transpose([interval(row["accuracy"], row["examples"]) for row in rows])
    return axes.errorbar(positions, accuracies, abs(ends - accuracies), marker="o", capsize=3, elinewidth=1, **style)


def _by_radius(axes: Axes, rows: Rows) -> None:
    ticks, radii = [0.0], sorted(row["eps"] for row in rows)
    for eps in radii:
        if eps - ticks[-1] > radii[-1] / 16:  # Labels need room.
            ticks.append(eps)
    axes.set_xticks(ticks, [radius(eps) for eps in ticks], rotation=30)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel=f"{NORM_NAMES[rows[0]['norm']]} radius", ylabel="accuracy", ylim=(0, 1.02))


def by_epoch(axes: Axes, label: str) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="epoch", ylabel=label)


def _per_layer(axes: Axes, lines: dict[str, tuple[Any, Any]]) -> None:
    """Draws a line for each layer, from dark for the first to light for the last. The legend names only a few."""
    colours = matplotlib.colormaps["viridis"](np.linspace(0, 0.9, len(lines)))
    named = set(np.linspace(0, len(lines) - 1, _MOST_NAMED_LAYERS).round().astype(int))
    drawn = [
        axes.plot(x, y, color=c, marker=".", markersize=3)[0] for (x, y), c in zip(lines.values(), colours, strict=True)
    ]
    names = [path.removesuffix("/kernel")[-30:] for path in lines]
    axes.legend(
        [drawn[i] for i in sorted(named)],
        [names[i] for i in sorted(named)],
        fontsize=7,
        loc="center left",
        bbox_to_anchor=(1, 0.5),
    )

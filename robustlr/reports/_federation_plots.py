"""The plots of a federated run."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from robustlr.reports._plots import Rows

_MOST_CLIENTS, _MOST_CLASSES, _LETTERS_ON_AN_AXIS = 50, 10, 40


def curve(axes: Axes, history: Rows, name: str) -> None:
    lines = {"held out": f"validation_{name}", "training (not private)": name} if name != "epsilon" else {"": name}
    for label, key in lines.items():
        if rows := [row for row in history if row.get(key) is not None]:
            axes.plot([row["round"] for row in rows], [row[key] for row in rows], marker=".", label=label)
    if name == "accuracy":
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    if name == "epsilon":
        axes.set_ylim(bottom=0)
    elif axes.lines:
        axes.legend()
    _by_round(axes, "epsilon of the client who has spent most" if name == "epsilon" else name)


def bytes_sent(axes: Axes, history: Rows) -> None:
    for label, key, style in (("to the clients", "bytes_down", "-"), ("by the clients", "bytes_up", "--")):
        axes.plot([row["round"] for row in history], np.cumsum([row[key] for row in history]), style, label=label)
    axes.yaxis.set_major_formatter(EngFormatter("B"))
    axes.legend()
    _by_round(axes, "sent so far")


def clients(axes: Axes, facts: dict[str, Any]) -> None:
    units = {unit: facts[f"client_{unit}"] or [None] * len(facts["client_names"]) for unit in ("rows", "people")}
    sizes, counts = [rows or people or 0 for rows, people in zip(*units.values(), strict=True)], facts["label_counts"]
    unit = " or ".join(name for name, own in units.items() if any(own))
    classes = sorted({label for own in counts or () for label in own})
    if len(sizes) > _MOST_CLIENTS:
        axes.hist(sizes, 30)
        axes.set(xlabel=unit, ylabel="clients")
        return
    if 0 < len(classes) <= _MOST_CLASSES:
        heights = np.array([[own.get(label, 0) for own in counts] for label in classes])
        bars = [
            axes.bar(range(len(sizes)), row, bottom=below)
            for row, below in zip(heights, heights.cumsum(0) - heights, strict=True)
        ]
        axes.legend(
            bars,
            classes,
            title="label (not private)",
            fontsize=8,
            title_fontsize=8,
            loc="center left",
            bbox_to_anchor=(1, 0.5),
        )
    else:
        axes.bar(range(len(sizes)), sizes)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if len(names := facts["client_names"]) * (max(map(len, names)) + 1) <= _LETTERS_ON_AN_AXIS:
        axes.set_xticks(range(len(names)), names)
    axes.set(xlabel="client", ylabel=unit)


def _by_round(axes: Axes, label: str) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="round", ylabel=label)
    axes.set_xlim(left=0)

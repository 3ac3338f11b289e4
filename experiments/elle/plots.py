"""The studies' figures."""

from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from experiments.records import Record
from experiments.tables import monitor_label
from robustlr.reports import radius

Key = tuple[str, str, float, str]  # The data, the model, the radius and the label.
Groups = dict[Key, list[Record]]


def curves(path: Path, groups: Groups) -> None:
    """The monitor's accuracy and E by epoch: a row for each data set, model and radius, and a line for each run."""
    panels, styles = list(dict.fromkeys(key[:3] for key in groups)), _styles(groups)
    figure = Figure(figsize=(11, 0.6 + 2.8 * len(panels)), layout="constrained")
    rows = dict(zip(panels, figure.subplots(len(panels), 2, squeeze=False), strict=True))
    attack = monitor_label(record["monitor"] for records in groups.values() for record in records)
    for key, records in groups.items():
        accuracy, error = rows[key[:3]]
        for record in records:
            epochs = np.arange(len(record["curves"]["pgd"])) + 1
            accuracy.plot(epochs, 100 * np.array(record["curves"]["pgd"]), label=key[3], **styles[key[3]])
            error.plot(epochs, np.array(record["curves"]["linearity_error"], float), **styles[key[3]])
        accuracy.set(title=f"{key[0]}, {key[1]}, Linf {radius(key[2])}", ylabel=f"Validation {attack}, %")
        error.set(ylabel="Local linearity error E", yscale="log")
    for accuracy, _ in rows.values():
        accuracy.set_ylim(bottom=0)
    for axes in figure.axes:
        axes.set_xlabel("Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _save(figure, path)


def against_radius(path: Path, groups: Groups, attack: str, attack_label: str) -> None:
    """Test accuracy, clean and attacked at the radius of training, with the range over seeds."""
    panels, styles = list(dict.fromkeys(key[:2] for key in groups)), _styles(groups)
    figure = Figure(figsize=(11, 0.6 + 3 * len(panels)), layout="constrained")
    for panel, (clean, attacked) in zip(panels, figure.subplots(len(panels), 2, squeeze=False), strict=True):
        radii = sorted({key[2] for key in groups if key[:2] == panel})
        for label, style in styles.items():
            points = {eps: groups[key] for eps in radii if (key := (*panel, eps, label)) in groups}
            for axes, read in ((clean, lambda test: test["clean"]), (attacked, lambda test: test[attack]["accuracy"])):
                values = [[100 * read(record["test"]) for record in records] for records in points.values()]
                axes.plot(list(points), list(map(np.mean, values)), label=label, **style)
                axes.vlines(list(points), list(map(min, values)), list(map(max, values)), color=style["color"])
                axes.set_xticks(radii, list(map(radius, radii)), rotation=30)
                axes.set(xlabel="Linf radius", ylim=(0, 101))
        clean.set(title=", ".join(panel), ylabel="Test %")
        attacked.set(ylabel=attack_label)
    _save(figure, path)


def _styles(groups: Groups) -> dict[str, dict[str, Any]]:
    colours = matplotlib.colormaps["tab10"]
    labels = enumerate(dict.fromkeys(key[3] for key in groups))
    return {
        label: {"color": colours(n % 10), "ls": ("-", "--", ":")[n // 10 % 3], "marker": "."} for n, label in labels
    }


def _save(figure: Figure, path: Path) -> None:
    lines: dict[str, Any] = {}
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        lines |= dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
    figure.legend(list(lines.values()), list(lines), loc="outside right upper", frameon=False, fontsize=9)
    figure.savefig(path, dpi=80)

"""The studies' figures."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from experiments.harness import plots
from experiments.harness.records import Record
from experiments.harness.tables import monitor_label
from robustlr.reports import radius

Key = tuple[str, str, float, str]  # The data, the model, the radius and the label.
Groups = dict[Key, list[Record]]


def curves(groups: Groups) -> Figure:
    """The monitor's accuracy and E by epoch: a row for each data set, model and radius, and a line for each run."""
    panels, styles = list(dict.fromkeys(key[:3] for key in groups)), _styles(groups)
    figure, rows = _pairs(panels)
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
    return figure


def against_radius(groups: Groups, attack: str, attack_label: str) -> Figure:
    """Test accuracy, clean and attacked at the radius of training, with the range over seeds."""
    panels, styles = list(dict.fromkeys(key[:2] for key in groups)), _styles(groups)
    figure, rows = _pairs(panels)
    for panel, (clean, attacked) in rows.items():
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
    return figure


def _pairs(names: list[Any]) -> tuple[Figure, dict[Any, list[Axes]]]:
    """A row of two panels for each name."""
    figure, panels = plots.panels(2, len(names))
    return figure, {name: panels[2 * row : 2 * row + 2] for row, name in enumerate(names)}


def _styles(groups: Groups) -> dict[str, dict[str, Any]]:
    labels = enumerate(dict.fromkeys(key[3] for key in groups))
    return {label: {"color": f"C{n}", "ls": ("-", "--", ":")[n // 10 % 3], "marker": "."} for n, label in labels}

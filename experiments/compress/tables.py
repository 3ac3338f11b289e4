"""The table and the plot of `quality`."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from experiments.harness import plots
from experiments.harness.records import Record
from experiments.harness.tables import (
    accuracy_with_warnings,
    column,
    mean_and_spread,
    mean_count,
    mean_minutes,
    write_table,
)
from robustlr.attacks import LABELS

_NAMES = {
    "dense": "Dense",
    "ours": "compress",
    "svd": "Plain SVD",
    "whitening": "Input whitening",
    "pruning": "Torch-Pruning",
    "unattacked": "compress --eps 0",
    "autoattack": "compress, AutoAttack",
    "ours-int8": "compress, int8",
    "dense-int8": "int8 alone",
}
# Each figure's label, digits and unit, the most telling first.
_FIGURES = {
    "perplexity": ("perplexity", 1, 1),
    "clean_accuracy": ("accuracy %", 1, 100),
    "cosine": ("cosine", 4, 1),
}
_HEADER = ["Case", "Method", "Recovery", "Quality", "Attacked %", "Other text", "Divergence", "Parameters", "MB"]
_HEADER += ["Speed-up"]


def write(out: Path, results: Mapping[str, list[Record]]) -> str:
    """`results` has each case's records, of all seeds."""
    lines = max(math.ceil(len(results) / 3), 1)
    figure, panels = plots.panels(3, lines, size=(12, 3.8 * lines))
    for unused in panels[len(results) :]:
        unused.remove()
    rows = []
    for (title, records), axes in zip(results.items(), panels, strict=False):
        groups = {("dense", 0): list({r["seed"]: r["dense"] for r in records[::-1] if "dense" in r}.values())}
        for record in records:
            groups.setdefault((record["method"], record["steps"]), []).append(record)
        key = next(key for key in _FIGURES if records[0][key] is not None)
        rows += [[title, *_cells(*run, own, key)] for run, own in groups.items()]
        _draw(axes, title, groups, key)
    plots.save(figure, out / "quality.png")
    return write_table(out / "quality", _HEADER, rows)


def _cells(method: str, steps: int, records: list[Record], key: str) -> list[str]:
    def values(name: str) -> list[Any]:
        return [record[name] for record in records if record.get(name) is not None]

    (label, digits, unit), attacked = _FIGURES[key], values("attacked")
    taken = mean_count(values("steps_taken") or [steps])
    recovery = f"{taken} steps" + (f", {mean_minutes(s)} min" if (s := values("recovery_seconds")) else "")
    timed = [np.divide(r["against_milliseconds"], r["milliseconds"]) for r in records if "against_milliseconds" in r]
    return [
        _NAMES[method],
        recovery if steps else "",
        f"{quality} {label}" if (quality := mean_and_spread(values(key), digits, unit)) else "",
        f"{accuracy_with_warnings(attacked)} {LABELS[attacked[0]['ensemble']]}" if attacked else "",
        mean_and_spread(values("other_perplexity"), 1),
        mean_and_spread(values("divergence")),
        mean_count(values("parameters")) if values("parameters") else "",
        mean_and_spread(values("bytes"), 1, 1e-6),
        ", ".join(f"{ratio:.1f}" for ratio in np.mean(timed, 0)) if timed else "",
    ]


def _draw(axes: Axes, title: str, groups: Mapping[tuple[str, int], list[Record]], key: str) -> None:
    label, _, unit = _FIGURES[key]
    attacked = all(record.get("attacked") for records in groups.values() for record in records)
    label, keys = ("accuracy under attack %", ("attacked", "accuracy")) if attacked else (label, (key,))
    methods = list(dict.fromkeys(method for method, _ in groups if method not in ("dense", "autoattack")))
    for (method, steps), records in groups.items():
        if None in (values := column(records, *keys)) or method == "autoattack":
            continue
        if method == "dense":
            axes.axhline(unit * np.mean(values), color="0.2", linestyle="--", label="dense")
            continue
        colour = plots.OURS if method.startswith("ours") else plots.PEERS
        fill = colour if steps else "white"
        axes.plot(
            [methods.index(method)] * len(values),
            unit * np.array(values),
            "o",
            color=colour,
            markerfacecolor=fill,
            markersize=4 if steps and records[0]["recovery"] == "short" else 8,
        )
    for fill, size, name in (("white", 8, "no recovery"), ("0.3", 4, "short recovery"), ("0.3", 8, "full recovery")):
        axes.plot([], [], "o", color="0.3", markerfacecolor=fill, markersize=size, label=name)
    axes.set_xticks(range(len(methods)), [_NAMES[method] for method in methods], rotation=35, ha="right")
    axes.set(ylabel=label, yscale="log" if key == "perplexity" else "linear", xlim=(-0.5, len(methods) - 0.5))
    if unit == 100:  # A narrower range would make chance look like a difference.
        axes.set_ylim(bottom=min(axes.get_ylim()[0], axes.get_ylim()[1] - 20), top=axes.get_ylim()[1] + 1)
    axes.set_title(title, fontsize=9)

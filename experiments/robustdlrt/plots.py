"""The figure of one of RobustDLRT's studies."""

import statistics
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.harness import plots
from experiments.harness.records import Record
from experiments.harness.studies import Results
from experiments.robustdlrt.studies import Attack


def overview(results: Results, attacks: Sequence[Attack]) -> Figure:
    """The table's own attacks, the strong one against size, and a layer's spectrum.

    Where rows are named for beta, size against beta comes first instead. Where no model is compressed, the layer's
    condition number stands in for size.
    """
    sweep = [(row, records) for row, records in results if row.label.startswith("Beta")]
    figure, (first, sizes, spectra) = plots.panels(3, size=(13, 3.8))
    compressed = any(record["compression"] for _, records in results for record in records)
    measure, label = (_removed, "Parameters removed, %") if compressed else (_condition, "Condition number")
    for index, (row, records) in enumerate(results):
        points = [(measure(record), 100 * record["strong"]["accuracy"]) for record in records]
        sizes.plot(*zip(*points, strict=True), "os"[index // 10 % 2], label=row.label)
        spectra.semilogy(values := records[0]["spectrum"]["singular_values"], marker="." * (len(values) < 9))
    sizes.set(xlabel=label, ylabel="Accuracy under the strong attack, %")
    sizes.locator_params(axis="x", nbins=5)
    spectra.set(xlabel="Direction", ylabel="Singular value of a middle layer")
    if sweep:
        _against_beta(first, sweep)
    else:
        _by_attack(first, results, attacks)
    return figure


def _removed(record: Record) -> float:
    return 100 * record["compression"]


def _condition(record: Record) -> float:
    values = record["spectrum"]["singular_values"]
    return values[0] / values[-1] if values[-1] else np.inf


def _by_attack(axes: Axes, results: Results, attacks: Sequence[Attack]) -> None:
    """A line joins the radii of one attack."""
    columns = [("clean", "clean"), *((name, f"{name} {eps:g}") for name, eps in attacks)]
    for index, (_, records) in enumerate(results):
        means = 100 * np.mean([[c["top1"] for c in (record["clean"], *record["attacked"])] for record in records], 0)
        for name in dict(columns):
            places = [place for place, column in enumerate(columns) if column[0] == name]
            axes.plot(places, means[places], ".-", color=f"C{index}")
    axes.set_xticks(range(len(columns)), [label for _, label in columns], rotation=40, ha="right", fontsize="small")
    axes.set_ylabel("Accuracy (diagnostic), %")


def _against_beta(axes: Axes, results: Results) -> None:
    removed = {row.label.removeprefix("Beta "): statistics.mean(map(_removed, records)) for row, records in results}
    axes.plot(list(removed), list(removed.values()), "o-", color="0.3")
    axes.set(xlabel="Beta", ylabel="Parameters removed, %")

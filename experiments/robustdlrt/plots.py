"""The figure of one of RobustDLRT's studies."""

import statistics
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.records import Record
from experiments.robustdlrt.studies import Row

Results = Sequence[tuple[Row, list[Record]]]


def overview(results: Results) -> Figure:
    """Robust accuracy against size, and a layer's spectrum. Size against beta too, where rows are named for it."""
    sweep = [(row, records) for row, records in results if row.label.startswith("Beta")]
    figure = Figure(figsize=(12 if sweep else 10, 3.8), layout="constrained")
    panels = figure.subplots(1, 3 if sweep else 2)
    sizes, spectra = panels[-2:]
    for row, records in results:
        points = [(100 * record["compression"], 100 * record["strong"]["accuracy"]) for record in records]
        sizes.plot(*zip(*points, strict=True), "o", label=row.label)
        spectra.semilogy(values := records[0]["spectrum"]["singular_values"], marker="." * (len(values) < 9))
    sizes.set(xlabel="Parameters removed, %", ylabel="Accuracy under the strong attack, %")
    sizes.locator_params(axis="x", nbins=5)
    spectra.set(xlabel="Direction", ylabel="Singular value of a middle layer")
    if sweep:
        _against_beta(panels[0], sweep)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def _against_beta(axes: Axes, results: Results) -> None:
    removed = {
        row.label.removeprefix("Beta "): 100 * statistics.mean(record["compression"] for record in records)
        for row, records in results
    }
    axes.plot(list(removed), list(removed.values()), "o-", color="0.3")
    axes.set(xlabel="Beta", ylabel="Parameters removed, %")

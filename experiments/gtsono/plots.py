"""The studies' figures."""

import numpy as np
from matplotlib.figure import Figure

from experiments.harness import plots
from experiments.harness.studies import Results
from experiments.harness.tables import column


def robust_against_clean(results: Results, eps: float, *, weak: bool) -> Figure:
    figure, (axes,) = plots.panels()
    for row, records in results:
        points = 100 * np.array([(record["clean_accuracy"], record["attacks"][0]["worst_case"]) for record in records])
        (clean, robust), spread = points.mean(0), points.std(0, ddof=min(1, len(points) - 1))
        axes.errorbar(clean, robust, xerr=spread[0], yerr=spread[1], marker="o", elinewidth=0.7, label=row.label)
    attack = "PGD-20 (diagnostic)" if weak else "every attack"
    axes.set(xlabel="clean accuracy, %", ylabel=f"accuracy under {attack} at Linf {eps:.3g}, %")
    return figure


def losses(results: Results, target: float) -> Figure:
    figure, (axes,) = plots.panels()
    for row, records in results:
        epochs = range(1, len(records[0]["losses"]) + 1)
        plots.band(axes, epochs, column(records, "losses"), np.median, label=row.label)
    axes.axhline(target, color="grey", linestyle=":")
    axes.set(xlabel="epoch", ylabel="training loss: median and range over seeds", yscale="log")
    return figure

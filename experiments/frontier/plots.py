"""The frontier's figure."""

import statistics
from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from experiments.frontier.studies import Arm
from experiments.records import Record
from robustlr.training._wording import interval


def against_size(results: Sequence[tuple[Arm, list[Record]]], attack: str) -> Figure:
    """A line for each way of training. Its bars are Wilson's 95% intervals, for the images alone."""
    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for index, label in enumerate(dict.fromkeys(arm.label for arm, _ in results)):
        points = sorted({_point(records) for arm, records in results if arm.label == label})
        sizes, accuracies, lows, highs = zip(*points, strict=True)
        axes.plot(sizes, accuracies, marker="osD^v<>P"[index % 8], color=f"C{index}", label=label)
        axes.vlines(sizes, lows, highs, color=f"C{index}", alpha=0.4)
    axes.set(xscale="log", xlabel="Parameters", ylabel=attack)
    axes.xaxis.set(
        major_locator=LogLocator(subs=(1, 3)), major_formatter=EngFormatter(), minor_formatter=NullFormatter()
    )
    axes.yaxis.label.set_fontsize("small")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def _point(records: list[Record]) -> tuple[float, ...]:
    accuracy = statistics.mean(record["accuracy"] for record in records)
    size = statistics.mean(record["compression"]["parameters"] for record in records)
    return size, *(100 * share for share in (accuracy, *interval(accuracy, len(records[0]["robust"]))))

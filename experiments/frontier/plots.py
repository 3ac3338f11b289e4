"""The frontier's figure."""

import statistics
import textwrap
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from experiments.harness import plots
from experiments.harness.records import Record
from experiments.harness.studies import Results
from robustlr.reports import interval


class _Point(NamedTuple):
    """A mean over seeds, in percent. `low` and `high` are Wilson's 95% interval for `robust`, for the images alone."""

    size: float
    clean: float
    robust: float
    low: float
    high: float


def overview(results: Results, attack: str, clean_key: str) -> Figure:
    """Robust and clean accuracy against size, or by way of training where all have one size."""
    lines = {
        label: sorted({_point(records, clean_key) for arm, records in results if arm.label == label})
        for label in dict.fromkeys(arm.label for arm, _ in results)
    }
    sizes = [point.size for points in lines.values() for point in points]
    one_size = len(sizes) == len(lines) and max(sizes) < 1.1 * min(sizes)
    height = 1.2 + 0.25 * len(lines) if one_size else 3.8
    figure, (robust, clean) = plots.panels(2, size=(10, height), sharey=one_size)
    (_by_training if one_size else _against_size)(robust, clean, lines)
    robust.set_title(textwrap.fill(f"Accuracy under {attack}, %", 45), fontsize="medium")
    clean.set_title("Clean accuracy, %", fontsize="medium")
    return figure


def _against_size(robust: Axes, clean: Axes, lines: dict[str, list[_Point]]) -> None:
    for index, (label, points) in enumerate(lines.items()):
        sizes, cleans, robusts, lows, highs = zip(*points, strict=True)
        marker, color = "osD^v<>P"[index % 8], f"C{index}"
        robust.plot(sizes, robusts, marker=marker, color=color, label=label)
        robust.vlines(sizes, lows, highs, color=color, alpha=0.4)
        clean.plot(sizes, cleans, marker=marker, color=color)
    for axes in (robust, clean):
        axes.set(xscale="log", xlabel="Parameters")
        axes.xaxis.set(
            major_locator=LogLocator(subs=(1, 3)), major_formatter=EngFormatter(), minor_formatter=NullFormatter()
        )


def _by_training(robust: Axes, clean: Axes, lines: dict[str, list[_Point]]) -> None:
    for label, (point,) in lines.items():
        robust.plot([point.low, point.high], [label, label], color="C0", alpha=0.4)
        robust.plot(point.robust, label, "o", color="C0")
        clean.plot(point.clean, label, "o", color="C0")
    robust.set_ylim(len(lines) - 0.5, -0.5)


def _point(records: list[Record], clean_key: str) -> _Point:
    size = statistics.mean(record["compression"]["parameters"] for record in records)
    clean, robust = (statistics.mean(record[key] for record in records) for key in (clean_key, "accuracy"))
    return _Point(size, *(100 * share for share in (clean, robust, *interval(robust, len(records[0]["robust"])))))

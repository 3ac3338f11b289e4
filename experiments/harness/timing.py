"""The main program of a benchmark of steps, and its table and plot."""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from experiments.harness import plots, workers
from experiments.harness.arguments import count, parsed, script_parser
from experiments.harness.logbook import Logbook
from experiments.harness.tables import Table, median_and_range, milliseconds
from experiments.harness.workers import ALLOCATORS, Timings

SHARE = "Share of the matmul rate"
_EPILOG = "Run it while nothing else runs. The same command again keeps the timings that it has finished."


@contextlib.contextmanager
def timing_arguments(
    argv: Sequence[str] | None,
    description: str | None,
    scales: Collection[str],
    out: str,
    cases: Collection[str],
    *,
    texts: bool = False,
    earlier: bool = False,
    **defaults: Any,
) -> Iterator[argparse.Namespace]:
    """The flags of a benchmark, with any other `defaults`. One on `texts` needs --data.

    With `earlier`, it takes a folder with an earlier version.
    """
    parser = script_parser(description, scales, out, _EPILOG)
    data_help = "SST-2, or other texts in two classes" if texts else "images to time on (default: random ones)"
    parser.add_argument("--data", required=texts, help=data_help)
    parser.add_argument("--allocators", nargs="+", choices=ALLOCATORS, default=["default"])
    if cases:
        parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--rounds", type=count, default=3, help="timings of each case")
    if earlier:
        parser.add_argument("--earlier", type=_checkout, help="a folder with an earlier version, to time beside this")
    parser.set_defaults(earlier=None, **defaults)
    with parsed(parser, argv) as arguments:
        yield arguments


def _checkout(text: str) -> str:
    if not Path(text, "experiments").is_dir():
        raise argparse.ArgumentTypeError(f"must be a copy of the repository, and {text} has no folder experiments")
    return str(Path(text).resolve())


class Benchmark(Logbook):
    """The timings in `stem`.json under --out. The modules `ours` and `peers` of `package` prepare the cases."""

    def __init__(
        self, package: str, arguments: argparse.Namespace, stem: str, libraries: Iterable[str], **settings: Any
    ) -> None:
        flags = {name: getattr(arguments, name, None) for name in ("scale", "data", "cases", "rounds")}
        flags |= {"earlier": Path(arguments.earlier).name} if arguments.earlier else {}
        super().__init__(arguments.out / f"{stem}.json", flags | settings, libraries)
        self.package, self.rounds, self.source = package, arguments.rounds, arguments.data
        self.earlier = arguments.earlier

    def time(self, name: str, steps: Mapping[str, int], workload: Any, allocator: str, main: str = "") -> Timings:
        """`steps` has the cases, and the number of steps in one timing of each. --earlier repeats the case `main`."""
        options = {"allocator": allocator, "rounds": self.rounds}
        options |= {"earlier": (self.earlier, main)} if self.earlier and main in steps else {}

        def measure() -> Timings:
            print(f"Timing {name}", flush=True)
            return workers.measure(self.package, steps, workload, self.source, **options)

        return self.recorded(name, measure)


def in_turns(calls: Sequence[Callable[[], object]], rounds: int) -> np.ndarray:
    """The seconds `[call, round]` in this process. The calls take turns, so that a drift in speed favours none."""
    seconds = np.zeros((rounds, len(calls)))
    for turn, index in np.ndindex(seconds.shape):
        began = time.perf_counter()
        calls[index]()
        seconds[turn, index] = time.perf_counter() - began
    return seconds.T


def ratios(timings: Timings, case: str, base: str) -> list[float]:
    """The time of `case` over that of `base` in each round, which timed both within seconds of one another."""
    return np.divide(timings[case]["milliseconds"], timings[base]["milliseconds"]).tolist()


def label(labels: Mapping[str, str], case: str) -> str:
    return "The earlier version" if case == workers.EARLIER else labels[case]


def share(timed: Mapping[str, Any]) -> str:
    return f"{statistics.median(timed['shares']):.0%}" if "shares" in timed else ""


def times_table(title: str, results: Mapping[str, Timings], labels: Mapping[str, str], bases: Sequence[str]) -> Table:
    """A row for each allocator and case, with its time over that of each of `bases` that was timed."""
    bases = [base for base in bases if all(base in timings for timings in results.values())]
    rows = [
        [
            label(labels, case),
            allocator,
            milliseconds(timed["milliseconds"]),
            *(median_and_range(ratios(timings, case, base), 2) for base in bases),
            share(timed),
            f"{timed['peak_bytes'] / 1e9:.1f}",
        ]
        for allocator, timings in results.items()
        for case, timed in timings.items()
    ]
    return [title, "Allocator", "ms per step", *(f"Over {labels[base]}" for base in bases), SHARE, "Peak GB"], rows


def plot_times(path: Path, results: Mapping[str, Timings], labels: Mapping[str, str]) -> None:
    """A panel for each result under its name, and a bar for each case."""
    figure, panels = plots.panels(len(results), size=(4 + 2.6 * len(results), 3.8), sharey=True)
    for axes, (name, timings) in zip(panels, results.items(), strict=True):
        medians = [round(statistics.median(timed["milliseconds"]), 1) for timed in timings.values()]
        colours = [plots.PEERS if workers.is_peer(case) else plots.OURS for case in timings]
        axes.bar_label(
            axes.barh([label(labels, case) for case in timings], medians, color=colours), fmt="%.4g", padding=2
        )
        axes.set_title("\n".join(name.rsplit(", ", 1)), fontsize=10)
        axes.set(xlabel=f"ms per step on {next(iter(timings.values()))['device']}", xlim=(0, 1.2 * max(medians)))
    panels[0].invert_yaxis()
    plots.save(figure, path)

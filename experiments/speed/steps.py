"""Times training and attack steps beside PyTorch, on whatever device both find. It needs the `peers` extra.

    python -m experiments.speed.steps --scale cpu --out runs/speed

Run it while nothing else runs. The same command again keeps the workloads that it has finished.
"""

import argparse
import json
import os
import statistics
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from experiments.speed.workers import ALLOCATORS, measure
from experiments.speed.workloads import CYCLE, SCALES
from experiments.tables import median_and_range, write_table

CASES = {
    "torch": "PyTorch, dense",
    "torch-channels-last": "PyTorch, dense, channels last",
    "tensorly": "tensorly-torch, Tucker",
    "tensorly-channels-last": "tensorly-torch, Tucker, channels last",
    "dense": "robustlr, dense",
    "robust-dlrt": "RobustDLRT, the trainer's step",
    "dlrt": "The same without the regulariser",
    "own-loop": "RobustDLRT, a plain loop",
    "input-gradient": "One input gradient",
    "pgd": "One PGD step",
}
# Each ratio is the first case's time over the second's.
RATIOS = [
    ("torch", "robust-dlrt"),
    ("torch-channels-last", "robust-dlrt"),
    ("tensorly", "robust-dlrt"),
    ("tensorly-channels-last", "robust-dlrt"),
    ("torch", "own-loop"),
    ("dense", "torch"),
    ("dense", "torch-channels-last"),
    ("robust-dlrt", "dlrt"),
    ("pgd", "input-gradient"),
]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--scale", choices=SCALES, default="cpu")
    parser.add_argument("--data", help="images to time on (default: random ones)")
    parser.add_argument("--allocators", nargs="+", choices=ALLOCATORS, default=list(ALLOCATORS))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=5, help=f"timings of {CYCLE} steps for each case")
    parser.add_argument("--out", type=Path, default=Path("runs/speed"))
    arguments = parser.parse_args(argv)
    if arguments.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {arguments.rounds}")

    settings = {name: getattr(arguments, name) for name in ("scale", "data", "cases", "rounds")}
    settings["versions"] = {name: metadata.version(name) for name in ("jax", "torch", "tensorly-torch")}
    settings["cores"] = os.cpu_count()
    path = arguments.out / "steps.json"
    record: Any = (
        json.loads(path.read_text()) if path.exists() else {"format_version": 1, "settings": settings, "results": {}}
    )
    if record["settings"] != settings:
        parser.error(f"{path} was measured with other settings; choose another --out")
    arguments.out.mkdir(parents=True, exist_ok=True)

    for allocator in arguments.allocators:
        for workload in SCALES[arguments.scale]:
            if (name := f"{workload.name}, {allocator} allocator") not in record["results"]:
                print(f"Timing {name}", flush=True)
                options = {"allocator": allocator, "rounds": arguments.rounds, "source": arguments.data}
                record["results"][name] = measure(
                    dict.fromkeys(arguments.cases, CYCLE), workload, package="experiments.speed", **options
                )
                path.with_suffix(".partial").write_text(json.dumps(record) + "\n")
                path.with_suffix(".partial").replace(path)
    _write_tables(arguments.out, record["results"], arguments.cases)
    _plot(arguments.out / "steps.png", record["results"], arguments.cases)


def _write_tables(out: Path, results: dict[str, Any], cases: Sequence[str]) -> None:
    def times(result: dict[str, Any]) -> str:
        return median_and_range(result["milliseconds"], 0)

    def start_up(result: dict[str, Any]) -> str:
        seconds = result["first_cycle_seconds"] - CYCLE * statistics.median(result["milliseconds"]) / 1000
        return f"{max(seconds, 0):.0f} s, {result['peak_bytes'] / 1e9:.1f} GB"

    def ratio(first: dict[str, Any], second: dict[str, Any]) -> str:
        """The median over rounds, each of which timed both cases within seconds of one another."""
        values = [a / b for a, b in zip(first["milliseconds"], second["milliseconds"], strict=True)]
        return median_and_range(values, 2)

    for stem, title, cell in (
        ("times", "Milliseconds per step", times),
        ("start-up", "Compilation, peak memory", start_up),
    ):
        rows = [[CASES[case], *(cell(result[case]) for result in results.values())] for case in cases]
        print(write_table(out / stem, [title, *results], rows))
    pairs = [(a, b) for a, b in RATIOS if a in cases and b in cases]
    rows = [[f"{a} / {b}", *(ratio(result[a], result[b]) for result in results.values())] for a, b in pairs]
    print(write_table(out / "ratios", ["Ratio of times", *results], rows))


def _plot(path: Path, results: dict[str, Any], cases: Sequence[str]) -> None:
    from matplotlib.figure import Figure  # Not at the top, where it would count in every worker's memory.

    figure = Figure(figsize=(3 + 2.6 * len(results), 3.8), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    colours = ["#9aa3b0" if case.startswith(("torch", "tensorly")) else "#2a6fbb" for case in cases]
    for axes, (name, result) in zip(panels, results.items(), strict=True):
        medians = [statistics.median(result[case]["milliseconds"]) for case in cases]
        axes.bar_label(axes.barh([CASES[case] for case in cases], medians, color=colours), fmt="%.0f", padding=2)
        axes.set_title("\n".join(name.rsplit(", ", 1)), fontsize=10)
        axes.set(xlabel=f"ms per step on {result[cases[0]]['device']}", xlim=(0, 1.2 * max(medians)))
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    main()

"""Times a training step with each penalty, beside PyTorch's ELLE step. It needs the `peers` extra.

    python -m experiments.elle.step_times --scale cpu --out runs/elle-steps

Run it while nothing else runs. The same command again keeps the allocators that it has finished.
"""

import argparse
import json
import statistics
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from experiments.speed.workers import ALLOCATORS, measure
from experiments.speed.workloads import CYCLE, Workload
from experiments.tables import median_and_range, write_table

CASES = {
    "fgsm": "FGSM",
    "elle": "FGSM + ELLE",
    "gradalign": "FGSM + GradAlign",
    "llr": "FGSM + LLR",
    "cure": "FGSM + CURE",
    "pgd": "PGD-10",
    "elle-low-rank": "FGSM + ELLE, RobustDLRT",
    "torch-elle": "PyTorch: FGSM + ELLE",
    "torch-elle-channels-last": "PyTorch: FGSM + ELLE, channels last",
    "torch-gradalign": "PyTorch: FGSM + GradAlign",
}
SCALES = {
    "smoke": Workload("vgg11", 32, 2, 4, 2),
    "cpu": Workload("vgg11", 32, 64, 48, 1),
    "paper": Workload("preact-resnet18", 32, 128, 96, 2),
}
_BASES = "fgsm", "elle", "torch-elle"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--scale", choices=SCALES, default="cpu")
    parser.add_argument("--data", help="images to time on (default: random ones)")
    parser.add_argument("--allocators", nargs="+", choices=ALLOCATORS, default=["default"])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3, help="timings of each case")
    parser.add_argument("--out", type=Path, default=Path("runs/elle-steps"))
    arguments = parser.parse_args(argv)
    if arguments.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {arguments.rounds}")

    settings = {name: getattr(arguments, name) for name in ("scale", "data", "cases", "rounds")}
    libraries = {"torch" if case.startswith("torch") else "jax" for case in arguments.cases}
    settings["versions"] = {name: metadata.version(name) for name in sorted(libraries)}
    path, workload = arguments.out / "step-times.json", SCALES[arguments.scale]
    record: Any = {"format_version": 1, "settings": settings, "results": {}}
    if path.exists() and (record := json.loads(path.read_text()))["settings"] != settings:
        parser.error(f"{path} was measured with other settings; choose another --out")
    arguments.out.mkdir(parents=True, exist_ok=True)
    for allocator in arguments.allocators:
        if allocator not in record["results"]:
            options = {"allocator": allocator, "rounds": arguments.rounds, "source": arguments.data}
            steps = {case: CYCLE if case.endswith("low-rank") else 1 for case in arguments.cases}
            record["results"][allocator] = measure(steps, workload, package="experiments.elle", **options)
            path.with_suffix(".partial").write_text(json.dumps(record) + "\n")
            path.with_suffix(".partial").replace(path)

    bases = [case for case in _BASES if case in arguments.cases]
    header = [workload.name, "Allocator", "ms per step", *(f"Over {CASES[case]}" for case in bases), "Peak GB"]
    rows = [_row(case, name, result, bases) for name, result in record["results"].items() for case in result]
    print(write_table(arguments.out / "step-times", header, rows))
    _plot(arguments.out / "step-times.png", next(iter(record["results"].values())), workload)


def _row(case: str, allocator: str, result: dict[str, Any], bases: Sequence[str]) -> list[str]:
    """Ratios are taken within each round, in which all cases ran in turn."""
    times = result[case]["milliseconds"]
    ratios = ([a / b for a, b in zip(times, result[base]["milliseconds"], strict=True)] for base in bases)
    figures = median_and_range(times, 0), *(median_and_range(values, 2) for values in ratios)
    return [CASES[case], allocator, *figures, f"{result[case]['peak_bytes'] / 1e9:.1f}"]


def _plot(path: Path, result: dict[str, Any], workload: Workload) -> None:
    from matplotlib.figure import Figure  # Not at the top, where it would count in every worker's memory.

    figure = Figure(figsize=(7, 1.2 + 0.3 * len(result)), layout="constrained")
    axes, medians = figure.subplots(), [statistics.median(timed["milliseconds"]) for timed in result.values()]
    colours = ["#9aa3b0" if case.startswith("torch") else "#2a6fbb" for case in result]
    axes.bar_label(axes.barh([CASES[case] for case in result], medians, color=colours), fmt="%.0f", padding=2)
    axes.set(title=workload.name, xlabel=f"ms per step on {next(iter(result.values()))['device']}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    main()

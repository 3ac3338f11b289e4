"""Times training and attack steps beside PyTorch, on whatever device both find. It needs the `peers` extra.

python -m experiments.speed.steps --scale cpu --out runs/speed
"""

import os
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from experiments.harness.tables import median_and_range, milliseconds, write_table
from experiments.harness.timing import SHARE, Benchmark, label, plot_times, ratios, share, timing_arguments
from experiments.harness.workers import ALLOCATORS, Timings
from experiments.harness.workloads import CYCLE, Workload

SCALES = {
    "smoke": [Workload("vgg11", 32, 2, 4, 2)],
    "cpu": [Workload("vgg11", 32, 64, 48, 1), Workload("resnet18", 64, 32, 64, 2)],
    # The RobustDLRT paper's image sizes, batches and largest rank, on the same two networks.
    "paper": [Workload("vgg11", 32, 128, 200, 2), Workload("resnet18", 224, 256, 200, 2)],
}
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
    ("earlier", "robust-dlrt"),
    ("torch", "earlier"),
    ("torch", "own-loop"),
    ("dense", "torch"),
    ("dense", "torch-channels-last"),
    ("robust-dlrt", "dlrt"),
    ("pgd", "input-gradient"),
]


def main(argv: Sequence[str] | None = None) -> None:
    with timing_arguments(
        argv, __doc__, SCALES, "runs/speed", CASES, earlier=True, allocators=ALLOCATORS, rounds=5
    ) as arguments:
        libraries = "jax", "torch", "tensorly-torch"
        benchmark = Benchmark("experiments.speed", arguments, "steps", libraries, cores=os.cpu_count())
    steps = dict.fromkeys(arguments.cases, CYCLE)
    for allocator in arguments.allocators:
        for workload in SCALES[arguments.scale]:
            benchmark.time(f"{workload.name}, {allocator} allocator", steps, workload, allocator, "robust-dlrt")
    _write_tables(arguments.out, benchmark.results, list(next(iter(benchmark.results.values()))))
    plot_times(arguments.out / "steps.png", benchmark.results, CASES)


def _write_tables(out: Path, results: dict[str, Timings], cases: Sequence[str]) -> None:
    def times(result: dict[str, Any]) -> str:
        return milliseconds(result["milliseconds"])

    def start_up(result: dict[str, Any]) -> str:
        seconds = result["first_cycle_seconds"] - CYCLE * statistics.median(result["milliseconds"]) / 1000
        return f"{max(seconds, 0):.0f} s, {result['peak_bytes'] / 1e9:.1f} GB"

    for stem, title, cell in (
        ("times", "Milliseconds per step", times),
        ("start-up", "Compilation, peak memory", start_up),
        ("shares", SHARE, share),
    ):
        rows = [[label(CASES, case), *(cell(result[case]) for result in results.values())] for case in cases]
        print(write_table(out / stem, [title, *results], rows))
    pairs = [(a, b) for a, b in RATIOS if a in cases and b in cases]
    rows = [
        [f"{a} / {b}", *(median_and_range(ratios(result, a, b), 2) for result in results.values())] for a, b in pairs
    ]
    print(write_table(out / "ratios", ["Ratio of times", *results], rows))


if __name__ == "__main__":
    main()

"""Times each optimizer's step on SNOpt's image network, and the gradient beside torchdiffeq's. It needs `peers`.

    python -m experiments.gtsono.step_times --scale cpu --out runs/gtsono

Run it while nothing else runs. A refresh is timed apart, and averaged in at one step in a hundred.
"""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from experiments.speed.workers import ALLOCATORS, measure
from experiments.speed.workloads import Workload
from experiments.tables import median_and_range, write_table

PERIOD = 100
CASES = {
    "adam": "Adam",
    "sgd": "SGD",
    "gda": "GDA",
    "snopt": "SNOpt",
    "gtsono": "GTSONO",
    "c-gtsono": "c-GTSONO",
    "batch-adversary": "Per-batch adversary",
    "refresh": "GTSONO's step with a refresh",
    "gradient": "The gradient alone",
    "torch": "torchdiffeq's gradient",
    "torch-channels-last": "torchdiffeq's gradient, channels last",
}
_REFRESHING = "snopt", "gtsono", "c-gtsono", "batch-adversary"


@dataclasses.dataclass(frozen=True)
class Solve:
    """A batch, the RK4 steps of each solve, and the training steps of each timing."""

    batch: int
    solver_steps: int
    steps: int

    def batch_of(self, source: str | None) -> tuple[np.ndarray, np.ndarray]:
        return Workload("ode-cnn", 32, self.batch, 0, 1).batch_of(source)


SCALES = {"smoke": Solve(2, 1, 1), "cpu": Solve(128, 2, 3), "paper": Solve(128, 5, 100)}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--scale", choices=SCALES, default="cpu")
    parser.add_argument("--data", help="images to time on (default: random ones)")
    parser.add_argument("--allocator", choices=ALLOCATORS, default="default")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), help="beside Adam and the refresh")
    parser.add_argument("--rounds", type=int, default=5, help="timings of each case")
    parser.add_argument("--out", type=Path, default=Path("runs/gtsono"))
    arguments = parser.parse_args(argv)
    if arguments.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {arguments.rounds}")

    work, cases = SCALES[arguments.scale], {*arguments.cases, "adam", "gtsono", "refresh"}
    options = {"allocator": arguments.allocator, "rounds": arguments.rounds, "source": arguments.data}
    steps = {case: 1 if case == "refresh" else work.steps for case in CASES if case in cases}
    results = measure(steps, work, package="experiments.gtsono", **options)
    times = {case: np.array(result["milliseconds"]) for case, result in results.items()}
    extra = (times["refresh"] - times["gtsono"]) / PERIOD
    times = {case: values + extra * (case in _REFRESHING) for case, values in times.items()}

    peaks = {case: result["peak_bytes"] for case, result in results.items()}
    peaks = {case: max(peak, peaks["refresh"] * (case in _REFRESHING)) for case, peak in peaks.items()}

    bases = [case for case in ("adam", "torch", "torch-channels-last") if case in times]
    name = f"Batch {work.batch}, {4 * work.solver_steps} evaluations, {arguments.allocator} allocator"
    rows = [
        [
            CASES[case],
            median_and_range(values.tolist(), 0),
            *(median_and_range((values / times[base]).tolist(), 2) for base in bases),
            f"{peaks[case] / 1e9:.1f}",
        ]
        for case, values in times.items()
    ]
    header = [name, "ms", *(f"Over {CASES[base]}" for base in bases), "Peak GB"]
    print(write_table(arguments.out / "step-times", header, rows))


if __name__ == "__main__":
    main()

"""Times each optimizer's step on SNOpt's image network, and the gradient beside torchdiffeq's. It needs `peers`.

    python -m experiments.gtsono.step_times --scale cpu --out runs/gtsono

A refresh is timed apart, and averaged in at one step in a hundred. Adam, GTSONO and the refresh are always timed.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from experiments.harness.tables import write_table
from experiments.harness.timing import Benchmark, times_table, timing_arguments
from experiments.harness.workers import Timings, is_peer
from experiments.harness.workloads import Workload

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
_BASES = "adam", "torch", "torch-channels-last"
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
    with timing_arguments(argv, __doc__, SCALES, "runs/gtsono", CASES, earlier=True, rounds=5) as arguments:
        libraries = ["jax", "torch", "torchdiffeq"] if any(map(is_peer, arguments.cases)) else ["jax"]
        benchmark = Benchmark("experiments.gtsono", arguments, "step-times", libraries)
    work, cases = SCALES[arguments.scale], {*arguments.cases, "adam", "gtsono", "refresh"}
    steps = {case: 1 if case == "refresh" else work.steps for case in CASES if case in cases}
    for allocator in arguments.allocators:
        benchmark.time(allocator, steps, work, allocator, "gradient")
    results = {allocator: with_refreshes(timings) for allocator, timings in benchmark.results.items()}
    title = f"Batch {work.batch}, {4 * work.solver_steps} evaluations"
    print(write_table(arguments.out / "step-times", *times_table(title, results, CASES, _BASES)))


def with_refreshes(timings: Timings) -> Timings:
    """The optimizers that refresh bear their share of its time, and its peak memory."""
    extra = np.subtract(timings["refresh"]["milliseconds"], timings["gtsono"]["milliseconds"]) / PERIOD
    return timings | {
        case: {
            "milliseconds": (timed["milliseconds"] + extra).tolist(),
            "peak_bytes": max(timed["peak_bytes"], timings["refresh"]["peak_bytes"]),
        }
        for case, timed in timings.items()
        if case in _REFRESHING
    }


if __name__ == "__main__":
    main()

"""Times a training step with each penalty, beside PyTorch's ELLE step. It needs the `peers` extra.

python -m experiments.elle.step_times --scale cpu --out runs/elle-steps
"""

from collections.abc import Sequence

from experiments.harness.tables import write_table
from experiments.harness.timing import Benchmark, plot_times, times_table, timing_arguments
from experiments.harness.workers import is_peer
from experiments.harness.workloads import CYCLE, Workload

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
    with timing_arguments(argv, __doc__, SCALES, "runs/elle-steps", CASES) as arguments:
        libraries = sorted({"torch" if is_peer(case) else "jax" for case in arguments.cases})
        benchmark = Benchmark("experiments.elle", arguments, "step-times", libraries)
    workload = SCALES[arguments.scale]
    steps = {case: CYCLE if case.endswith("low-rank") else 1 for case in arguments.cases}
    for allocator in arguments.allocators:
        benchmark.time(allocator, steps, workload, allocator)
    print(write_table(arguments.out / "step-times", *times_table(workload.name, benchmark.results, CASES, _BASES)))
    titled = {f"{workload.name}, {allocator} allocator": timings for allocator, timings in benchmark.results.items()}
    plot_times(arguments.out / "step-times.png", titled, CASES)


if __name__ == "__main__":
    main()

"""Trains a low-rank model on handwritten digits, beside its dense form and a narrow dense net of its size.

python -m experiments.demo
"""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from experiments.harness.runs import metrics
from robustlr import training
from robustlr.runtime import use_compilation_cache

EPS = 0.1
_INPUTS, _CLASSES, _FULL_WIDTH, _UNITS = 64, 10, 512, 128
_SHARED = {"model": "mlp", "adversarial": "fgsm", "eps": EPS, "learning_rate": 0.01, "monitor_examples": 0}
_LOW_RANK = {"rank": 32, "tolerance": 0.25}
_SHOWN_EPOCHS = 8


def units_for(parameters: int) -> int:
    """The width at which the dense net is nearest to that size."""

    def size(units: int) -> int:
        return sum((n_in + 1) * n_out for n_in, n_out in itertools.pairwise((_INPUTS, units, units, units, _CLASSES)))

    return min(range(1, _UNITS + 1), key=lambda units: abs(size(units) - parameters))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, default=Path("runs/demo"), help="the others' folders are named after it")
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args(argv)
    use_compilation_cache()

    def train(folder: str, units: int, **options: Any) -> dict[str, Any]:
        options |= _SHARED | {"epochs": given.epochs, "seed": given.seed, "attack_examples": 1000}
        try:
            return training.train(training.Config(width=units / _FULL_WIDTH, **options), folder, progress=False)
        except ValueError as error:
            parser.error(str(error))

    print(f"Training three nets on 8 x 8 digits, against an attack that changes each pixel by up to {EPS}.", flush=True)
    ours = train(str(given.out), _UNITS, **_LOW_RANK)
    epochs = metrics(given.out)
    print("\nThe ranks of the low-rank one, at the start and after each of its first epochs:")
    for path, last in epochs[-1]["ranks"].items():
        course = " ".join(str(row["ranks"][path][0]) for row in epochs[:_SHOWN_EPOCHS])
        print(f"  {path}: {_LOW_RANK['rank']} {course}, and {last[0]} at the end", flush=True)
    narrow = units_for(ours["compression"]["parameters"])
    reports = {
        f"Dense, {_UNITS} units wide": train(f"{given.out}-dense", _UNITS, method="dense"),
        f"Narrow dense, {narrow} wide": train(f"{given.out}-narrow", narrow, method="dense"),
        f"Low rank, {_UNITS} wide": ours,
    }
    print(f"\n{'':24}{'Parameters':>12}{'Accuracy':>12}{'Under attack':>15}")
    for label, report in reports.items():
        size, attacked = report["compression"]["parameters"], report["robust_accuracy"][-1]
        print(f"{label:24}{size:>12,}{report['clean_accuracy']:>12.1%}{attacked['accuracy']:>15.1%}")
    print(f"\nThe attack is APGD, on {attacked['examples']} test digits: 4 points either way can be chance.")
    print(f"The low-rank model's report: {given.out / 'report.html'}")


if __name__ == "__main__":
    main()

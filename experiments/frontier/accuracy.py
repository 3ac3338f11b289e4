"""Trains the presets and their controls, attacks all on the same images, and plots robust accuracy against size.

python -m experiments.frontier.accuracy --scale cpu --data cifar10=cifar10/ ucmerced=photos/ --out runs/frontier
"""

import functools
import os
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from experiments.frontier.plots import overview
from experiments.frontier.studies import SCALES, TUNING, Arm, Study
from experiments.harness.records import Record
from experiments.harness.runs import Options, earlier_runs, outcome
from experiments.harness.studies import Results, run_studies
from experiments.harness.tables import (
    Table,
    accuracy_with_warnings,
    column,
    diagnostic,
    listed,
    mean_count,
    mean_minutes,
    percentages,
)
from experiments.harness.trials import Trials
from robustlr import attacks
from robustlr.attacks import LABELS
from robustlr.reports import ATTACK_NAMES, radius

TUNING_ATTACK = [functools.partial(attacks.pgd, steps=10, loss="margin")]


class Frontier(Trials):
    study: Study

    def trained(self, run: Options) -> Record | None:
        """Its `seconds` include those of the runs that it starts or learns from."""

        def describe(report: Record) -> Record:
            return {
                **{name: report[name] for name in ("clean_accuracy", "validation_accuracy", "compression")},
                "epochs": report["config"]["epochs"],
                "seconds": sum(self.runs.report(each)["training_seconds"] for each in (run, *earlier_runs(run))),
                "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
            }

        stages = [self.trained(earlier) for earlier in earlier_runs(run)]
        if any(stage and stage.get("diverged") for stage in stages):
            return {"options": run, "diverged": True}
        return self.runs.trained(run, "cost", describe) if all(stages) else None

    def tested(self, run: Options) -> Record | None:
        study, tuning = self.study, self.study.ensemble == TUNING

        def attack() -> Record:
            ensemble = TUNING_ATTACK if tuning else study.ensemble
            examples = self.runs.sample(run, study.part, study.examples)
            result = self.runs.attack(run, examples, eps=study.eps, ensemble=ensemble)
            return outcome_by_example(result)

        name = study.part if tuning else study.ensemble
        return self.runs.recorded(run, f"{name}-{study.eps:.4g}-{study.examples}", attack)

    def description(self) -> str:
        return (
            f"{self.study.description} Clean accuracy is on the whole {self.study.part} split, and the attack is "
            f"{_attack(self.study)} on up to {self.study.examples:,} of its images. Intervals are for the images, and "
            "leave out the spread over seeds. Minutes include compilation and any warm start or teacher; epochs and "
            "cores do not."
        )

    def tables(self, results: Results) -> dict[str, Table]:
        header = ["Size", "Training", "Parameters", "Multiply-adds", "Epochs", "Minutes", "Cores", "Clean %"]
        header += [diagnostic("Attacked %") if self.study.ensemble == TUNING else "Attacked %"]
        header += ["The size's first row less this, with a paired 95% interval"]
        return {"": (header, [_row(self.study, arm, records, results) for arm, records in results])}

    def figures(self, results: Results) -> dict[str, Figure]:
        return {"": overview(results, _attack(self.study), _clean_key(self.study))}


def outcome_by_example(result: attacks.EnsembleResult) -> Record:
    return outcome(result) | {"robust": "".join(str(int(held)) for held in result.robust)}


def paired_interval(ours: list[Record], theirs: list[Record]) -> tuple[float, float, float]:
    """The difference in robust accuracy, and Student's 95% interval over the images. Seeds are averaged first."""
    first, second = ({r["options"]["seed"]: list(map(int, r["robust"])) for r in side} for side in (ours, theirs))
    if not (shared := first.keys() & second.keys()):
        return np.nan, np.nan, np.nan
    difference = np.mean([np.subtract(first[seed], second[seed]) for seed in shared], 0)
    reach = stats.sem(difference) * stats.t.ppf(0.975, len(difference) - 1)
    return difference.mean(), difference.mean() - reach, difference.mean() + reach


def interval_cell(ours: list[Record], theirs: list[Record]) -> str:
    return "{:.1f} ({:.1f} to {:.1f})".format(*100 * np.array(paired_interval(ours, theirs)))


def _attack(study: Study) -> str:
    name = diagnostic(TUNING) if study.ensemble == TUNING else ATTACK_NAMES[LABELS[study.ensemble]]
    return f"{name} at Linf {radius(study.eps)}"


def _clean_key(study: Study) -> str:
    return "clean_accuracy" if study.part == "test" else "validation_accuracy"


def _row(study: Study, arm: Arm, records: list[Record], results: Results) -> list[str]:
    first = next(other for other in study.rows if other.size == arm.size)
    ours = next((found for other, found in results if other is first and other is not arm), None)
    return [
        arm.size,
        arm.label,
        *(mean_count(column(records, "compression", name)) for name in ("parameters", "multiply_adds")),
        str(records[0]["epochs"]),
        mean_minutes(column(records, "seconds")),
        listed(column(records, "cores")),
        percentages(column(records, _clean_key(study))),
        accuracy_with_warnings(records),
        interval_cell(ours, records) if ours else "",
    ]


def main(argv: Sequence[str] | None = None) -> None:
    run_studies(argv, __doc__, SCALES, "runs/frontier", Frontier)


if __name__ == "__main__":
    main()

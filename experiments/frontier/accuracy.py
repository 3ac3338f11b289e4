"""Trains the presets and their controls, attacks all on the same images, and plots robust accuracy against size.

    python -m experiments.frontier.accuracy --scale cpu --data cifar10=cifar10/ ucmerced=photos/ --out runs/frontier

The same command again resumes. Processes and hosts that share --out divide the runs among themselves.
"""

import functools
import os
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy import stats

from experiments.arguments import chosen_studies, data_sources, study_arguments
from experiments.frontier.plots import Results, overview
from experiments.frontier.studies import SCALES, TUNING, Arm, Study
from experiments.records import Record
from experiments.runs import Options, Runs, earlier_runs
from experiments.tables import diagnostic, percentages, write_table
from robustlr import attacks
from robustlr.attacks import LABELS
from robustlr.reports import ATTACK_NAMES, radius
from robustlr.runtime import is_first


def main(argv: Sequence[str] | None = None) -> None:
    with study_arguments(argv, __doc__, SCALES, "runs/frontier") as arguments:
        studies = chosen_studies(SCALES[arguments.scale](), arguments.studies)
        sources = data_sources(arguments.data, {study.dataset for study in studies.values()})
        for name, study in studies.items():
            for work in arguments.passes:
                runs = Runs(study.dataset, sources[study.dataset], arguments.out, work)
                found = [[_measured(runs, study, arm.run(seed)) for arm in study.arms] for seed in range(study.seeds)]
            if is_first():
                finished = ([record for record in seeds if record] for seeds in zip(*found, strict=True))
                _publish(arguments.out / name, study, [r for r in zip(study.arms, finished, strict=True) if r[1]])


def paired_interval(ours: list[Record], theirs: list[Record]) -> tuple[float, float, float]:
    """The difference in robust accuracy, and Student's 95% interval over the images. Seeds are averaged first."""
    first, second = ({r["options"]["seed"]: list(map(int, r["robust"])) for r in side} for side in (ours, theirs))
    if not (shared := first.keys() & second.keys()):
        return np.nan, np.nan, np.nan
    difference = np.mean([np.subtract(first[seed], second[seed]) for seed in shared], 0)
    reach = stats.sem(difference) * stats.t.ppf(0.975, len(difference) - 1)
    return difference.mean(), difference.mean() - reach, difference.mean() + reach


def _measured(runs: Runs, study: Study, run: Options) -> Record | None:
    tuning = study.ensemble == TUNING

    def attack() -> Record:
        ensemble = [functools.partial(attacks.pgd, steps=10, loss="margin")] if tuning else study.ensemble
        result = runs.attack(run, runs.sample(run, study.part, study.examples), eps=study.eps, ensemble=ensemble)
        return {
            "accuracy": result.accuracy,
            "robust": "".join(str(int(held)) for held in result.robust),
            "warnings": [finding.name for finding in result.warnings],
        }

    if (trained := _trained(runs, run)) is None:
        return None
    attacked = runs.recorded(
        run, f"{study.part if tuning else study.ensemble}-{study.eps:.4g}-{study.examples}", attack
    )
    return attacked and trained | attacked


def _trained(runs: Runs, run: Options) -> Record | None:
    def train() -> Record:
        report = runs.report(run)
        return {
            "options": run,
            **{name: report[name] for name in ("clean_accuracy", "validation_accuracy", "compression", "environment")},
            "epochs": report["config"]["epochs"],
            "seconds": report["training_seconds"] + sum(stage["seconds"] for stage in filter(None, stages)),
            "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        }

    stages = [_trained(runs, earlier) for earlier in earlier_runs(run)]
    return runs.recorded(run, "cost", train) if all(stages) else None


def _publish(stem: Path, study: Study, results: Results) -> None:
    name = diagnostic(TUNING) if study.ensemble == TUNING else ATTACK_NAMES[LABELS[study.ensemble]]
    attack = f"{name} at Linf {radius(study.eps)}"
    header = ["Size", "Training", "Parameters", "Multiply-adds", "Epochs", "Minutes", "Cores", "Clean %"]
    header += [diagnostic("Attacked %") if study.ensemble == TUNING else "Attacked %"]
    header += ["The size's first row less this, with a paired 95% interval"]
    table = write_table(stem, header, [_row(study, arm, records, results) for arm, records in results])
    count = f"{sum(len(records) for _, records in results)} of {study.seeds * len(study.arms)} runs are finished."
    text = (
        f"{study.description} Clean accuracy is on the whole {study.part} split, and the attack is {attack} on up to "
        f"{study.examples:,} of its images. Intervals are for the images, and leave out the spread over seeds. Minutes "
        f"include compilation and any warm start or teacher; epochs and cores do not. {count}\n\n{table}"
    )
    stem.with_suffix(".md").write_text(text, encoding="utf-8")
    print(text)
    if results:
        overview(results, attack, _clean_key(study)).savefig(stem.with_suffix(".png"), dpi=100)


def _clean_key(study: Study) -> str:
    return "clean_accuracy" if study.part == "test" else "validation_accuracy"


def _row(study: Study, arm: Arm, records: list[Record], results: Results) -> list[str]:
    first = next(other for other in study.arms if other.size == arm.size)
    ours = next((found for other, found in results if other is first and other is not arm), None)
    warned = ", ".join(sorted({name for record in records for name in record["warnings"]}))
    sizes = (statistics.mean(r["compression"][name] for r in records) for name in ("parameters", "multiply_adds"))
    return [
        arm.size,
        arm.label,
        *(f"{size:,.0f}" for size in sizes),
        str(records[0]["epochs"]),
        f"{statistics.mean(record['seconds'] for record in records) / 60:.1f}",
        ", ".join(sorted({str(record["cores"]) for record in records})),
        percentages([r[_clean_key(study)] for r in records]),
        percentages([record["accuracy"] for record in records]) + f" ({warned})" * bool(warned),
        "{:.1f} ({:.1f} to {:.1f})".format(*100 * np.array(paired_interval(ours, records))) if ours else "",
    ]


if __name__ == "__main__":
    main()

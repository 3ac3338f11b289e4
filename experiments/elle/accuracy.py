"""Trains with and without ELLE, and writes each study's table, its curves, and accuracy against radius.

    python -m experiments.elle.accuracy --scale cpu --data mnist=mnist.npz cifar10=cifar10/ --out runs/elle

The same command again resumes. Processes and hosts that share --out divide the runs among themselves, and each
writes the tables of all that are finished.
"""

import statistics
from collections.abc import Sequence
from pathlib import Path

from experiments.arguments import chosen_studies, data_sources, study_arguments
from experiments.elle import plots
from experiments.elle.studies import SCALES, Study
from experiments.elle.trials import Trial, Trials, attack_name
from experiments.records import Record
from experiments.tables import diagnostic, monitor_label, percentages, write_table
from robustlr.attacks import LABELS
from robustlr.reports import ATTACK_NAMES, radius
from robustlr.runtime import is_first

HEADER = ["Data", "Model", "Radius", "Training", "Seeds", "Monitor's attack", "Best %", "Last %"]
HEADER += [diagnostic("Last FGSM %"), "Ends"]


def main(argv: Sequence[str] | None = None) -> None:
    with study_arguments(argv, __doc__, SCALES, "runs/elle") as arguments:
        studies = chosen_studies(SCALES[arguments.scale](), arguments.studies)
        sources = data_sources(arguments.data, {trial.dataset for study in studies.values() for trial in study.trials})
        for name, study in studies.items():
            for work in arguments.passes:
                trials = {dataset: Trials(dataset, source, arguments.out, work) for dataset, source in sources.items()}
                records = [trials[trial.dataset].carry_out(trial) for trial in study.trials]
            if is_first():
                _publish(arguments.out / name, study, records)


def _publish(stem: Path, study: Study, records: list[Record | None]) -> None:
    groups: plots.Groups = {}
    for trial, record in zip(study.trials, records, strict=True):
        if record:
            model = record["config"]["model"] + (f" x{w:g}" if (w := record["config"].get("width")) else "")
            groups.setdefault((trial.dataset, model, record["config"]["eps"][0], trial.label), []).append(record)
    finished = f"{sum(map(len, groups.values()))} of {len(records)} runs are finished."
    attack = study.trials[0].attack
    header = [*HEADER, "Parameters", "Minutes"]
    if attack:
        header += ["Test %", f"{ATTACK_NAMES[LABELS[attack[0]]]} on {attack[1]:,} %"]
    if study.trials[0].whole_test:
        header.insert(-1, diagnostic("Test PGD-20 %"))
    table = write_table(stem, header, [_row(key, group, study.trials[0]) for key, group in groups.items()])
    stem.with_suffix(".md").write_text(f"{study.description} {finished}\n\n{table}", encoding="utf-8")
    print(f"{stem.name}: {finished}\n{table}")
    if groups:
        plots.curves(stem.with_name(f"{stem.name}-curves.png"), groups)
    if attack and len({key[2] for key in groups}) > 1:
        plots.against_radius(stem.with_name(f"{stem.name}-accuracy.png"), groups, attack_name(attack), header[-1])


def _row(key: plots.Key, records: list[Record], trial: Trial) -> list[str]:
    verdicts = [record["monitor"]["verdict"] for record in records]
    row = [
        key[0],
        key[1],
        radius(key[2]),
        key[3],
        str(len(records)),
        monitor_label(record["monitor"] for record in records),
    ]
    row += [percentages([record["monitor"][name] for record in records]) for name in ("best_pgd", "last_pgd")]
    row += [
        percentages([record["curves"]["fgsm"][-1] for record in records]),
        ", ".join(f"{verdicts.count(verdict)} {verdict}" for verdict in sorted(set(verdicts))),
        f"{statistics.mean(record['compression']['parameters'] for record in records):,.0f}",
        f"{statistics.mean(record['training_seconds'] for record in records) / 60:.1f}",
    ]
    if trial.attack:
        attacked = [record["test"][attack_name(trial.attack)] for record in records]
        warned = ", ".join(sorted({name for result in attacked for name in result["warnings"]}))
        row.append(percentages([record["test"]["clean"] for record in records]))
        if trial.whole_test:
            measured = [record["test"]["pgd"] for record in records if "pgd" in record["test"]]
            row.append(percentages(measured) if measured else "")
        row.append(percentages([result["accuracy"] for result in attacked]) + (f" ({warned})" if warned else ""))
    return row


if __name__ == "__main__":
    main()

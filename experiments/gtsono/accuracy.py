"""Trains neural ODEs with each optimizer, attacks them, and writes each study's table and plot.

    python -m experiments.gtsono.accuracy --scale cpu --data mnist=mnist.npz --out runs/gtsono

The same command again resumes. Processes and hosts that share --out divide the runs among themselves.
"""

import io
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from experiments.arguments import chosen_studies, data_sources, study_arguments
from experiments.gtsono import plots
from experiments.gtsono.studies import SCALES, Study
from experiments.gtsono.trials import Runner, epochs_to
from experiments.records import Record
from experiments.runs import Options, Runs
from experiments.tables import Table, diagnostic, median_and_range, percentages, write_table
from robustlr import data
from robustlr.runtime import is_first
from robustlr.store import write_whole


def main(argv: Sequence[str] | None = None) -> None:
    with study_arguments(argv, __doc__, SCALES, "runs/gtsono") as arguments:
        studies = chosen_studies(SCALES[arguments.scale](), arguments.studies)
        sources = data_sources(arguments.data, {study.dataset for study in studies.values()})
        if sources["digits"] == "digits":
            sources["digits"] = _digits_split_once(arguments.out)
        for name, study in studies.items():
            for work in arguments.passes:
                runner = Runner(study, Runs(study.dataset, sources[study.dataset], arguments.out, work, "optimizer"))
                chosen = {arm: best for arm, candidates in study.arms.items() if (best := runner.chosen(candidates))}
                results = {arm: runner.seeds(candidate) for arm, candidate in chosen.items()}
                timed = study.choose == "speed" and len(chosen) == len(study.arms)
                seconds = runner.epoch_seconds(chosen) if timed else None
            if is_first():
                _publish(arguments.out / name, runner, chosen, results, seconds or {})


def _digits_split_once(out: Path) -> str:
    """A run's seed would choose the test images too, and those of one seed would help to tune the others."""
    digits, path, content = data.load("digits", validation=0), out / "runs" / "digits.npz", io.BytesIO()
    np.savez(content, x_train=digits.train.x, y_train=digits.train.y, x_test=digits.test.x, y_test=digits.test.y)
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        write_whole(path, content.getvalue())
    return str(path)


def _publish(
    stem: Path, runner: Runner, chosen: dict[str, Options], results: dict[str, list[Record]], seconds: dict[str, float]
) -> None:
    study, records = runner.study, [record for records in results.values() for record in records]
    count = f"{len(records)} of {study.seeds * len(study.arms)} runs are finished."
    if diverged := [arm for arm, records in results.items() for record in records if record["diverged"]]:
        count += f" These diverged, and are left out: {', '.join(diverged)}."
    groups = {arm: kept for arm, records in results.items() if (kept := [r for r in records if not r["diverged"]])}
    table = _speed(study, groups, seconds) if study.choose == "speed" else _robustness(runner, groups)
    settings = [[arm, ", ".join(f"{name} {value}" for name, value in best.items())] for arm, best in chosen.items()]
    text = f"{study.description} {count}\n\n{write_table(stem, *table)}\n"
    text += write_table(stem.with_name(f"{stem.name}-settings"), ["Optimizer", "Chosen"], settings)
    stem.with_suffix(".md").write_text(text, encoding="utf-8")
    print(text)
    if groups and study.choose == "speed":
        plots.losses(stem.with_suffix(".png"), groups, study.target_loss)
    elif groups:
        plots.robust_against_clean(
            stem.with_suffix(".png"), groups, runner.radii(study.radii[0])[0], weak=study.gradients_only
        )


def _speed(study: Study, groups: dict[str, list[Record]], seconds: dict[str, float]) -> Table:
    rows = []
    for arm, records in groups.items():
        reached = [epochs for record in records if (epochs := epochs_to(study.target_loss, record))]
        epochs_text = median_and_range(reached, 0) if reached else ""
        time = median_and_range([n * seconds[arm] for n in reached], 2) if reached and arm in seconds else ""
        accuracy = percentages([record["clean_accuracy"] for record in records])
        rows.append([arm, f"{len(reached)} of {len(records)}", epochs_text, time, accuracy])
    return ["Optimizer", f"Seeds that reach {study.target_loss:g}", "Epochs", "Seconds", "Test %"], rows


def _robustness(runner: Runner, groups: dict[str, list[Record]]) -> Table:
    study, rows = runner.study, []
    header = ["Optimizer", "Radius in pixels", "Standardised", diagnostic("Published PGD-20 %"), "Seeds", "Test %"]
    header += [
        *(f"{name} %" if name == "AutoAttack" else diagnostic(f"{name} %") for name in runner.attack_names()),
        diagnostic("Worst case %") if study.gradients_only else "Worst case %",
        "Cosine: attacked, unrelated",
        "Warnings",
    ]
    header += ["Parameters, with the adversary's", "Minutes"]
    for index, radius in enumerate(study.radii):
        radii = [f"{value:.3g}" for value in runner.radii(radius)]
        published = {name: figures.get(radius.value, "") for name, figures in study.published.items()}
        for arm, records in groups.items():
            found = [record["attacks"][index] for record in records]
            cosines = zip(*(result["similarity"] for result in found), strict=True)
            row = [arm, *radii, published.get(arm, ""), str(len(records))]
            row += [percentages([record["clean_accuracy"] for record in records])]
            row += [percentages([result["accuracy"][name] for result in found]) for name in runner.attack_names()]
            row += [
                percentages([result["worst_case"] for result in found]),
                ", ".join(f"{statistics.mean(values):.2f}" for values in cosines),
                ", ".join(sorted({name for result in found for name in result["warnings"]})),
                f"{records[0]['parameters'] + records[0]['adversary_parameters']:,}",
                f"{statistics.mean(sum(record['seconds']) for record in records) / 60:.1f}",
            ]
            rows.append(row)
        rows += [[f"{name} (quoted)", *radii, figure] for name, figure in published.items() if name not in study.arms]
    return header, [row + [""] * (len(header) - len(row)) for row in rows]


if __name__ == "__main__":
    main()

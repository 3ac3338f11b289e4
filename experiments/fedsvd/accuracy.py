"""Runs FedSVD and its rivals, and writes each study's table and its accuracy by round.

    python -m experiments.fedsvd.accuracy --scale cpu --data sst2=SST-2/ --out runs/fedsvd

The same command again resumes. Processes and hosts that share --out divide the runs among themselves. The data is
public, so the runs record their times, and their noise comes from a fixed secret to be repeatable.
"""

import dataclasses
import json
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from experiments.arguments import chosen_studies, data_sources, study_arguments
from experiments.fedsvd import tuning_split
from experiments.fedsvd.studies import SCALES, Arm, Study
from experiments.records import FORMAT_VERSION, Record, digest, recorded
from experiments.runs import Options
from experiments.tables import percentages, write_table
from robustlr import training
from robustlr.reports import budget
from robustlr.runtime import is_first
from robustlr.simulation import with_defaults

HEADER = ["Data", "Method", "Epsilon", "Rate", "Seeds", "Validation %", "Test %", "Published %", "Drift", "Minutes"]
_SECRET = "these rows are public"


@dataclasses.dataclass(frozen=True)
class Runner:
    sources: dict[str, str]
    out: Path
    work: bool

    def record(self, dataset: str, options: Options, *, tuning: bool = False) -> Record | None:
        """None if the run is unfinished, and either `work` is off or another process has it in hand."""
        config = training.FederateConfig(unsafe_diagnostics=True if "epsilon" in options else None, **options)
        config = with_defaults(config, text=True, pretrained=True, clients=config.clients or 6)
        dataset, source = dataset + "-tuning" * tuning, self.sources[dataset]
        settings = {name: value for name, value in dataclasses.asdict(config).items() if value is not None}
        settings["data"] = dataset
        settings.pop("public_labels", None)  # The concentration says it already.
        name = f"{dataset}-{config.method}-{digest(settings)}"

        def measure() -> Record:
            data = tuning_split.write(source, self.out / "runs" / dataset) if tuning else source
            return _measure(dataclasses.replace(config, data=(data,)), self.out / "runs" / name) | {"config": settings}

        return recorded(self.out, name, measure, work=self.work)

    def results(self, study: Study, arm: Arm) -> tuple[list[Record], list[Record]]:
        """The finished runs that try the rates and, once all of those are, the finished seeds."""
        tries = [
            self.record(arm.dataset, arm.options | study.tuning | {"learning_rate": rate}, tuning=True)
            for rate in study.rates
        ]
        tried, options = list(filter(None, tries)), arm.options
        if len(tried) < len(tries):
            return tried, []
        if tried:
            options = options | {"learning_rate": max(tried, key=lambda r: r["accuracy"])["config"]["learning_rate"]}
        return tried, list(filter(None, (self.record(arm.dataset, options | {"seed": s}) for s in range(study.seeds))))


def main(argv: Sequence[str] | None = None) -> None:
    with study_arguments(argv, __doc__, SCALES, "runs/fedsvd", "folders with train and dev tables") as arguments:
        studies = chosen_studies(SCALES[arguments.scale](), arguments.studies)
        sources = data_sources(arguments.data, {arm.dataset for study in studies.values() for arm in study.arms})
        for name, study in studies.items():
            for work in arguments.passes:
                results = [Runner(sources, arguments.out, work).results(study, arm) for arm in study.arms]
            if is_first():
                _publish(arguments.out / name, study, results)


def _measure(config: training.FederateConfig, run: Path) -> Record:
    report = training.federate(config, run, secret=_SECRET)
    rounds = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return {
        "format_version": FORMAT_VERSION,
        "accuracy": report["clean_accuracy"],
        "curve": [
            (row["round"], row["validation_accuracy"]) for row in rounds if row["validation_accuracy"] is not None
        ],
        "epsilon": report["privacy"] and report["privacy"]["epsilon"],
        "drift": report["federation"]["row_space_drift"],
        "lost_rounds": report["federation"]["lost_rounds"],
        "training_seconds": report["training_seconds"],
        "environment": report["environment"],
    }


def _publish(stem: Path, study: Study, results: list[tuple[list[Record], list[Record]]]) -> None:
    finished = [(arm, records) for arm, (_, records) in zip(study.arms, results, strict=True) if records]
    count = f"{sum(len(records) for _, records in finished)} of {study.seeds * len(study.arms)} runs are finished."
    text = f"{study.description} {count}\n\n{write_table(stem, HEADER, [_row(*pair) for pair in finished])}"
    if study.rates:
        rows = [
            [arm.label, f"{record['config']['learning_rate']:g}", percentages([record["accuracy"]])]
            for arm, (tried, _) in zip(study.arms, results, strict=True)
            for record in tried
        ]
        text += "\n" + write_table(
            stem.with_name(f"{stem.name}-rates"), ["Method", "Rate", "Held-out training rows %"], rows
        )
    stem.with_suffix(".md").write_text(text, encoding="utf-8")
    print(text)
    if finished:
        _plot(stem.with_suffix(".png"), finished)


def _row(arm: Arm, records: list[Record]) -> list[str]:
    first = records[0]
    return [
        arm.dataset,
        arm.label,
        "none" if first["epsilon"] is None else budget(max(record["epsilon"] for record in records)),
        f"{first['config']['learning_rate']:g}",
        str(len(records)),
        percentages([record["curve"][-1][1] for record in records]),
        percentages([record["accuracy"] for record in records]),
        arm.published,
        "" if first["drift"] is None else f"{statistics.mean(record['drift'] for record in records):.2f}",
        f"{statistics.mean(record['training_seconds'] for record in records) / 60:.1f}",
    ]


def _plot(path: Path, finished: list[tuple[Arm, list[Record]]]) -> None:
    datasets = list(dict.fromkeys(arm.dataset for arm, _ in finished))
    figure = Figure(figsize=(5 * len(datasets), 3.6), layout="constrained")
    panels = dict(zip(datasets, figure.subplots(1, len(datasets), squeeze=False)[0], strict=True))
    for arm, records in finished:
        rounds = sorted(set.intersection(*({number for number, _ in record["curve"]} for record in records)))
        curves = np.array([[dict(record["curve"])[number] for number in rounds] for record in records])
        panels[arm.dataset].plot(rounds, curves.mean(0), marker=".", label=arm.label)
        panels[arm.dataset].fill_between(rounds, curves.min(0), curves.max(0), alpha=0.15)
    for dataset, axes in panels.items():
        axes.set(title=dataset, xlabel="round", ylabel="accuracy: mean and range over seeds")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    main()

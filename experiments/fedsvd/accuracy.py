"""Runs FedSVD and its rivals, and writes each study's table and its accuracy by round.

    python -m experiments.fedsvd.accuracy --scale cpu --data sst2=SST-2/ --out runs/fedsvd

Each data set is a folder with train and dev tables. It is public, so the runs record their times, and their noise
comes from a fixed secret to be repeatable.
"""

import dataclasses
import statistics
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from experiments.fedsvd import tuning_split
from experiments.fedsvd.studies import SCALES, Study
from experiments.harness import plots
from experiments.harness.names import digest, settings_of
from experiments.harness.records import Record
from experiments.harness.runs import Options, metrics
from experiments.harness.studies import Results, Row, Runner, run_studies
from experiments.harness.tables import Table, column, mean_minutes, percentages
from robustlr import training
from robustlr.reports import budget
from robustlr.simulation import with_defaults

HEADER = ["Data", "Method", "Epsilon", "Rate", "Seeds", "Validation %", "Test %", "Published %", "Drift", "Minutes"]
_SECRET = "these rows are public"


class FedSVD(Runner):
    study: Study

    def records(self, row: Row, seeds: range) -> list[Record | None]:
        """There are none until every rate has been tried."""
        if len(tried := self._tried(row)) < len(self.study.rates):
            return []
        best = {"learning_rate": _rate(max(tried, key=lambda record: record["accuracy"]))} if tried else {}
        return [self._record(row, best | {"seed": seed}) for seed in seeds]

    def _tried(self, row: Row) -> list[Record]:
        tries = [self.study.tuning | {"learning_rate": rate} for rate in self.study.rates]
        return [record for changes in tries if (record := self._record(row, changes, tuning=True))]

    def _record(self, row: Row, changes: Options, *, tuning: bool = False) -> Record | None:
        options, workspace = row.options | changes, self.workspace
        config = training.FederateConfig(unsafe_diagnostics=True if "epsilon" in options else None, **options)
        config = with_defaults(config, text=True, pretrained=True, clients=config.clients or 6)
        dataset, source = self._dataset(row) + "-tuning" * tuning, workspace.sources[self._dataset(row)]
        settings = settings_of(config, dataset)
        name = f"{dataset}-{config.method}-{digest(settings)}"

        def measure() -> Record:
            data = tuning_split.write(source, workspace.folder(dataset)) if tuning else source
            return _federated(dataclasses.replace(config, data=(data,)), workspace.folder(name)) | {"config": settings}

        return workspace.recorded(name, measure)

    def _dataset(self, row: Row) -> str:
        return row.dataset or self.study.dataset

    def tables(self, results: Results) -> dict[str, Table]:
        tables = {"": (HEADER, [[self._dataset(row), *_cells(row, records)] for row, records in results])}
        if self.study.rates:
            tried = [(row, record) for row in self.study.rows for record in self._tried(row)]
            rows = [[row.label, f"{_rate(record):g}", percentages([record["accuracy"]])] for row, record in tried]
            tables["-rates"] = ["Method", "Rate", "Held-out training rows %"], rows
        return tables

    def figures(self, results: Results) -> dict[str, Figure]:
        datasets = list(dict.fromkeys(self._dataset(row) for row, _ in results))
        labels = list(dict.fromkeys(row.label for row, _ in results))
        figure, panels = plots.panels(len(datasets))
        for row, records in results:
            curves, axes = list(map(dict, column(records, "curve"))), panels[datasets.index(self._dataset(row))]
            rounds = sorted(set.intersection(*map(set, curves)))
            accuracies = [[100 * curve[number] for number in rounds] for curve in curves]
            plots.band(axes, rounds, accuracies, color=f"C{labels.index(row.label)}", marker=".", label=row.label)
            axes.set(title=self._dataset(row), xlabel="round", ylabel="accuracy, %: mean and range over seeds")
        return {"": figure}


def _federated(config: training.FederateConfig, run: Path) -> Record:
    report = training.federate(config, run, secret=_SECRET)
    measured = [row for row in metrics(run) if row["validation_accuracy"] is not None]
    return {
        "accuracy": report["clean_accuracy"],
        "curve": [(row["round"], row["validation_accuracy"]) for row in measured],
        "epsilon": report["privacy"] and report["privacy"]["epsilon"],
        "drift": report["federation"]["row_space_drift"],
        "lost_rounds": report["federation"]["lost_rounds"],
        "training_seconds": report["training_seconds"],
        "environment": report["environment"],
    }


def _rate(record: Record) -> float:
    return record["config"]["learning_rate"]


def _cells(row: Row, records: list[Record]) -> list[str]:
    first = records[0]
    return [
        row.label,
        "none" if first["epsilon"] is None else budget(max(column(records, "epsilon"))),
        f"{_rate(first):g}",
        str(len(records)),
        percentages(column(records, "curve", -1, 1)),
        percentages(column(records, "accuracy")),
        row.published,
        "" if first["drift"] is None else f"{statistics.mean(column(records, 'drift')):.2f}",
        mean_minutes(column(records, "training_seconds")),
    ]


def main(argv: Sequence[str] | None = None) -> None:
    run_studies(argv, __doc__, SCALES, "runs/fedsvd", FedSVD)


if __name__ == "__main__":
    main()

"""Trains with and without ELLE, and writes each study's table, its curves, and accuracy against radius.

python -m experiments.elle.accuracy --scale cpu --data mnist=mnist.npz cifar10=cifar10/ --out runs/elle
"""

import functools
from collections.abc import Sequence

from matplotlib.figure import Figure

from experiments.elle import plots
from experiments.elle.studies import SCALES, Study
from experiments.harness.names import digest, settings_of
from experiments.harness.records import Record, whole_fingerprint
from experiments.harness.runs import PGD_20, Options, Runs, seeded
from experiments.harness.studies import Results, Row, Runner, run_studies
from experiments.harness.tables import (
    Table,
    accuracy_with_warnings,
    column,
    diagnostic,
    mean_count,
    mean_minutes,
    monitor_label,
    percentages,
)
from robustlr import attacks, training
from robustlr.attacks import LABELS
from robustlr.reports import ATTACK_NAMES, radius
from robustlr.training import with_defaults

HEADER = ["Data", "Model", "Radius", "Training", "Seeds", "Monitor's attack", "Best %", "Last %"]
HEADER += [diagnostic("Last FGSM %"), "Ends", "Parameters", "Minutes"]


class NamedByDefaults(Runs):
    """A run's name covers its options with the defaults filled in, and not its data."""

    def name(self, run: Options) -> str:
        parts = self.dataset, run["adversarial"], run.get("penalty"), digest(self.settings(run))
        return "-".join(filter(None, parts))

    def settings(self, run: Options) -> Options:
        config = with_defaults(self.config(run), self.splits(run | {"seed": 0}), pretrained=False)
        return settings_of(config, self.dataset)


class ELLE(Runner):
    """A run has one record, which grows by the attacks that studies ask for."""

    study: Study

    @functools.cached_property
    def runs(self) -> NamedByDefaults:
        return NamedByDefaults(self.workspace, self.study.dataset)

    def records(self, row: Row, seeds: range) -> list[Record | None]:
        return [self._record(seeded(row.options, seed), whole_test=row in self.study.whole_test) for seed in seeds]

    def _record(self, run: Options, *, whole_test: bool) -> Record | None:
        runs, name, attack = self.runs, self.runs.name(run), self.study.attack
        if (record := self.workspace.read(name)) and record["data_sha256"] != whole_fingerprint(runs.source):
            path = self.workspace.path(name)
            raise ValueError(f"{path} was measured on other data than {runs.source}; choose another --out")

        def measure() -> Record:
            record = self.workspace.read(name) or self._trained(run)
            if attack:
                record["test"]["clean"] = runs.report(run)["clean_accuracy"]
                record["test"][_key(attack)] = runs.evaluated(run, *attack, self.study.attack_eps)
            if whole_test:
                result = runs.attack(run, runs.splits(run).test, eps=run["eps"], ensemble=[attacks.fgsm, PGD_20])
                record["test"]["pgd"] = result.accuracy
            return record

        wanted = ([_key(attack)] if attack else []) + ["pgd"] * whole_test
        return self.workspace.recorded(name, measure, lambda record: record["test"].keys() >= set(wanted))

    def _trained(self, run: Options) -> Record:
        report = training.train(self.runs.config(run), self.runs.folder(run))  # It refuses a folder of other data.
        checkups = column(self.runs.epochs(run), "checkup")
        return {
            "config": self.runs.settings(run),
            "data_sha256": whole_fingerprint(self.runs.source),
            **{name: report[name] for name in ("compression", "monitor", "training_seconds", "environment")},
            "curves": {name: column(checkups, name) for name in checkups[0] if name != "examples"},
            "test": {},
        }

    def tables(self, results: Results) -> dict[str, Table]:
        header, attack = HEADER, self.study.attack
        if attack:
            header = [*header, "Test %", *[diagnostic("Test PGD-20 %")] * bool(self.study.whole_test), _title(attack)]
        return {"": (header, [self._row(row, records) for row, records in results])}

    def figures(self, results: Results) -> dict[str, Figure]:
        groups = {(self.study.dataset, _model(row), row.options["eps"], row.label): records for row, records in results}
        figures, attack = {"-curves": plots.curves(groups)}, self.study.attack
        if attack and len({row.options["eps"] for row, _ in results}) > 1:
            figures["-accuracy"] = plots.against_radius(groups, _key(attack), _title(attack))
        return figures

    def _row(self, row: Row, records: list[Record]) -> list[str]:
        monitors, tests = column(records, "monitor"), column(records, "test")
        verdicts = column(monitors, "verdict")
        cells = [self.study.dataset, _model(row), radius(row.options["eps"]), row.label, str(len(records))]
        cells += [
            monitor_label(monitors),
            *(percentages(column(monitors, name)) for name in ("best_pgd", "last_pgd")),
            percentages(column(records, "curves", "fgsm", -1)),
            ", ".join(f"{verdicts.count(verdict)} {verdict}" for verdict in sorted(set(verdicts))),
            mean_count(column(records, "compression", "parameters")),
            mean_minutes(column(records, "training_seconds")),
        ]
        if self.study.attack:
            cells.append(percentages(column(tests, "clean")))
            if self.study.whole_test:
                cells.append(percentages([test["pgd"] for test in tests if "pgd" in test]))
            cells.append(accuracy_with_warnings(column(tests, _key(self.study.attack))))
        return cells


def _model(row: Row) -> str:
    return row.options["model"] + (f" x{width:g}" if (width := row.options.get("width")) else "")


def _key(attack: tuple[str, int]) -> str:
    return f"{attack[0]}-{attack[1]}"


def _title(attack: tuple[str, int]) -> str:
    return f"{ATTACK_NAMES[LABELS[attack[0]]]} on {attack[1]:,} %"


def main(argv: Sequence[str] | None = None) -> None:
    run_studies(argv, __doc__, SCALES, "runs/elle", ELLE)


if __name__ == "__main__":
    main()

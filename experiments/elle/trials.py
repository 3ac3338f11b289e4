"""Runs one training and its attack, and keeps the figures in a small file. Studies share the runs that coincide."""

import dataclasses
import functools
import json

from experiments.records import FORMAT_VERSION, Record, claimed, digest, read_record, whole_fingerprint
from experiments.runs import Options, Runs
from robustlr import attacks, training
from robustlr.store import write_whole
from robustlr.training import with_defaults


@dataclasses.dataclass(frozen=True)
class Trial:
    """One run of a study.

    Attributes:
        dataset: The name of its data.
        label: Its row in the table, which the trials that differ only in seed share.
        options: For `training.Config`.
        attack: The ensemble and the number of test images. None keeps the test split out of the record.
        attack_eps: The radius of that attack, if it is not the one that was trained at.
        whole_test: Whether FGSM and PGD-20 also run on the whole test split. The monitor's 512 images leave a
            difference between seeds uncertain by up to two points.
    """

    dataset: str
    label: str
    options: Options
    attack: tuple[str, int] | None
    attack_eps: float | None = None
    whole_test: bool = False


class Trials(Runs):
    """A run is named with its defaults filled in, and has one record, which grows by the attacks that studies ask."""

    def carry_out(self, trial: Trial) -> Record | None:
        """None if the trial is unfinished, and either `work` is off or another process has it in hand."""
        path = self.out / "records" / f"{(name := self.name(trial.options))}.json"
        if (record := read_record(path)) and record["data_sha256"] != whole_fingerprint(self.source):
            raise ValueError(f"{path} was measured on other data than {self.source}; choose another --out")
        if self.work and not _is_finished(trial, record):
            with claimed(self.out, name) as ours:
                if not _is_finished(trial, record := read_record(path)) and ours:
                    record = record or self._trained(trial.options)
                    record["test"] |= self._tested(trial)
                    write_whole(path, (json.dumps(record) + "\n").encode())
        return record if _is_finished(trial, record) else None

    def name(self, run: Options) -> str:
        parts = self.dataset, run["adversarial"], run.get("penalty"), digest(self._settings(run))
        return "-".join(filter(None, parts))

    def _settings(self, run: Options) -> Options:
        config = with_defaults(self.config(run), self.splits(run | {"seed": 0}), pretrained=False)
        given = {name: value for name, value in dataclasses.asdict(config).items() if value is not None}
        return given | {"data": self.dataset}

    def _trained(self, run: Options) -> Record:
        report = training.train(self.config(run), self.folder(run))  # It refuses a folder that had other data.
        checkups = [epoch["checkup"] for epoch in self.epochs(run)]
        return {
            "format_version": FORMAT_VERSION,
            "config": self._settings(run),
            "data_sha256": whole_fingerprint(self.source),
            **{name: report[name] for name in ("compression", "monitor", "training_seconds", "environment")},
            "curves": {name: [checkup[name] for checkup in checkups] for name in checkups[0] if name != "examples"},
            "test": {},
        }

    def _tested(self, trial: Trial) -> Record:
        run, figures = trial.options, {}
        if trial.attack:
            figures["clean"], (ensemble, limit) = self.report(run)["clean_accuracy"], trial.attack
            ((row,),) = training.evaluate_runs(self.folder(run), eps=trial.attack_eps, ensemble=ensemble, limit=limit)
            warnings = [finding["name"] for finding in row["warnings"]]
            figures[attack_name(trial.attack)] = {"accuracy": row["accuracy"], "warnings": warnings}
        if trial.whole_test:
            cheap = [attacks.fgsm, functools.partial(attacks.pgd, steps=20)]
            figures["pgd"] = self.attack(run, self.splits(run).test, eps=run["eps"], ensemble=cheap).accuracy
        return figures


def attack_name(attack: tuple[str, int]) -> str:
    return f"{attack[0]}-{attack[1]}"


def _is_finished(trial: Trial, record: Record | None) -> bool:
    wanted = ([attack_name(trial.attack)] if trial.attack else []) + ["pgd"] * trial.whole_test
    return record is not None and all(name in record["test"] for name in wanted)

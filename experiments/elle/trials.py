"""Runs one training and its attack, and keeps the figures in a small file. Studies share the runs that coincide."""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

import jax

from experiments.records import Record, claimed, digest, read_record
from robustlr import attacks, data, training
from robustlr.data._dataset import fingerprint
from robustlr.training._defaults import with_defaults
from robustlr.training._folder import write_whole

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Trial:
    """One run of a study.

    Attributes:
        dataset: The name of its data.
        label: Its row in the table, which the trials that differ only in seed share.
        options: For `training.Config`.
        attack: The ensemble and the number of test images. None keeps the test split out of the record.
        attack_eps: The radius of that attack, if it is not the one that was trained at.
        whole_test: Whether the monitor's attacks also run on the whole test split. Its own 512 images leave the
            figure uncertain by up to two points.
    """

    dataset: str
    label: str
    options: dict[str, Any]
    attack: tuple[str, int] | None
    attack_eps: float | None = None
    whole_test: bool = False

    def config(self, source: str) -> training.Config:
        return training.Config(data=source, attack_examples=0, **self.options)


def carry_out(trial: Trial, source: str, out: Path, *, work: bool = True) -> Record | None:
    """The trial's record. None if it is unfinished, and either `work` is off or another process has it in hand."""
    config = _filled(trial.config(source))
    settings = {name: value for name, value in dataclasses.asdict(config).items() if value is not None}
    settings["data"] = trial.dataset
    name = "-".join(filter(None, (trial.dataset, config.adversarial, config.penalty, digest(settings))))
    path, run = out / "records" / f"{name}.json", out / "runs" / name
    if (stored := read_record(path)) and stored["data_sha256"] != _fingerprint(source):
        raise ValueError(f"{path} was measured on other data than {source}; choose another --out")
    if (record := _finished(trial, path)) or not work:
        return record
    with claimed(out, name) as ours:
        return _finished(trial, path) or (_work(trial, config, settings, run, path) if ours else None)


def attack_name(attack: tuple[str, int]) -> str:
    return f"{attack[0]}-{attack[1]}"


def _work(trial: Trial, config: training.Config, settings: Record, run: Path, path: Path) -> Record:
    print(f"{trial.label} on {trial.dataset}, seed {config.seed}: {run}", flush=True)
    report = training.train(config, run)
    epochs = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    record = read_record(path) or {
        "format_version": FORMAT_VERSION,
        "config": settings,
        "data_sha256": _fingerprint(config.data),
        "compression": report["compression"],
        "monitor": report["monitor"],
        "curves": {
            name: [row["checkup"][name] for row in epochs] for name in epochs[0]["checkup"] if name != "examples"
        },
        "training_seconds": report["training_seconds"],
        "environment": report["environment"],
        "test": {},
    }
    if trial.attack:
        ((row,),) = training.evaluate_runs(run, eps=trial.attack_eps, ensemble=trial.attack[0], limit=trial.attack[1])
        warnings = [finding["name"] for finding in row["warnings"]]
        record["test"]["clean"] = report["clean_accuracy"]
        record["test"][attack_name(trial.attack)] = {"accuracy": row["accuracy"], "warnings": warnings}
    if trial.whole_test:
        record["test"]["pgd"] = _pgd_on_test(config, run)
    write_whole(path, (json.dumps(record) + "\n").encode())
    return record


def _pgd_on_test(config: training.Config, run: Path) -> float:
    model, test = training.load(run), _dataset(config.data, config.validation).test
    (eps,) = config.eps or ()
    ensemble: list[Any] = [attacks.fgsm, functools.partial(attacks.pgd, steps=20)]
    problem = jax.random.key(0), model.apply_fn, model.params, test.inputs(), test.y
    return training.evaluate(*problem, norm=config.norm, eps=eps, ensemble=ensemble, progress=False).accuracy


def _finished(trial: Trial, path: Path) -> Record | None:
    record = read_record(path)
    wanted = [attack_name(trial.attack)] if trial.attack else []
    return record if record and all(name in record["test"] for name in wanted + ["pgd"] * trial.whole_test) else None


def _filled(config: training.Config) -> training.Config:
    return with_defaults(config, _dataset(config.data, config.validation), pretrained=False)


@functools.cache
def _fingerprint(source: str) -> str:
    return fingerprint(data.load(source, validation=0))


@functools.lru_cache(maxsize=1)
def _dataset(source: str, validation: float) -> data.Dataset:
    """For its sizes and shape, which the seed does not change."""
    return data.load(source, validation=validation)

"""Runs of `training.train` on one data set, named by their options, and the records of what was measured on them."""

import dataclasses
import functools
import json
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from experiments.harness.names import digest
from experiments.harness.records import Record, Workspace
from robustlr import attacks, data, training
from robustlr.data import fingerprint
from robustlr.ode import out_of_steps
from robustlr.options import EARLIER_RUNS, PRESETS, TUNED, TUNED_RATES
from robustlr.runtime import on_first

Options = dict[str, Any]  # For a config, but a warm start or a teacher is given by its own options.

PGD_20 = functools.partial(attacks.pgd, steps=20)


@dataclasses.dataclass(frozen=True)
class Runs:
    """The trainings on the data called `dataset`. The option `named_after` shows in a run's name."""

    workspace: Workspace
    dataset: str
    named_after: str = "method"

    @property
    def source(self) -> str:
        return self.workspace.sources[self.dataset]

    def recorded(self, run: Options, what: str | None, measure: Callable[[], Record]) -> Record | None:
        return self.workspace.recorded("-".join(filter(None, (self.name(run), what))), measure)

    def trained(self, run: Options, what: str | None, describe: Callable[[Record], Record]) -> Record | None:
        """A record of the run's options, whether it `diverged`, and if not, what `describe` takes from its report."""

        def measure() -> Record:
            try:
                report = self.report(run)
            except (FloatingPointError, RuntimeError, ValueError) as error:
                if not isinstance(error, FloatingPointError) and not out_of_steps(error):
                    raise
                return {"options": run, "diverged": True}
            return {"options": run, "diverged": False, "environment": report["environment"]} | describe(report)

        return self.recorded(run, what, measure)

    def report(self, run: Options) -> Record:
        """Trains the run, and those that it starts or learns from, as far as they are unfinished."""
        if (path := self.folder(run) / "report.json").exists():
            return json.loads(path.read_text(encoding="utf-8"))
        config = self.ready(run)
        if any((self.workspace.out / "records").glob(f"{self.name(run)}*.json")):
            warnings.warn(
                f"{self.name(run)} has records but no model, and training it again may give other weights. Remove "
                "its records, so that all its figures are of one model.",
                stacklevel=2,
            )
        return training.train(config, self.folder(run))

    def ready(self, run: Options) -> training.Config:
        """The run's config, once the runs that it starts or learns from are finished."""
        for earlier in earlier_runs(run):
            self.report(earlier)
        return self.config(run)

    def config(self, run: Options) -> training.Config:
        folders: Options = {option: self.folder(run[option]) for option in EARLIER_RUNS if option in run}
        return training.Config(data=self.source, attack_examples=0, **run | folders)

    def epochs(self, run: Options) -> list[Record]:
        self.report(run)
        return metrics(self.folder(run))

    def model(self, run: Options, rk4_steps: int | None = None) -> training.Trained:
        self.report(run)
        return _load(self.folder(run), rk4_steps=rk4_steps)

    def evaluated(self, run: Options, ensemble: str, limit: int, eps: float | None = None) -> Record:
        """The accuracy and the warnings of `robustlr evaluate`, by default at the radius of training."""
        self.report(run)
        ((row,),) = training.evaluate_runs(self.folder(run), eps=eps, ensemble=ensemble, limit=limit)
        return {"accuracy": row["accuracy"], "warnings": [finding["name"] for finding in row["warnings"]]}

    def attack(
        self, run: Options, examples: data.Split, *, eps: float, ensemble: Any, model: tuple[Any, Any] | None = None
    ) -> attacks.EnsembleResult:
        """The named ensembles take long, so they save their progress until they end.

        `model` is a function and its parameters, to attack in place of those that `load` gives.
        """
        if model is None:
            trained = self.model(run)
            model = trained.apply_fn, trained.params
        apply_fn, params = model
        folder = None
        if isinstance(ensemble, str):
            folder = self.workspace.folder(f"{self.name(run)}-{ensemble}-{eps:.4g}-{len(examples)}")
        problem = jax.random.key(0), apply_fn, params, examples.inputs(), examples.y
        result = training.evaluate(
            *problem, norm="linf", eps=eps, ensemble=ensemble, channels_first=False, folder=folder, progress=False
        )
        if folder:
            on_first(functools.partial(shutil.rmtree, folder, ignore_errors=True))
        return result

    def splits(self, run: Options) -> data.Dataset:
        return _splits(self.source, run["seed"], run.get("validation", 0.1), run.get("image_size"))

    def sample(self, run: Options, part: str, count: int) -> data.Split:
        """The same examples for all runs that have the same split."""
        return getattr(self.splits(run), part).sample(0, count)

    def folder(self, run: Options) -> Path:
        return self.workspace.folder(self.name(run))

    def name(self, run: Options) -> str:
        named = run | {option: self.name(run[option]) for option in EARLIER_RUNS if option in run}
        spelt_out = PRESETS.get(run.get("preset", ""), {}) | named
        settings: list[Any] = [_fingerprint(self.source, run.get("image_size")), sorted(spelt_out.items())]
        settings += [TUNED, TUNED_RATES] if run.get("preset") == "robust" else []
        return f"{self.dataset}-{run[self.named_after]}-{digest(settings)}"


def seeded(run: Options, seed: int) -> Options:
    """The run at that seed, which its warm start and its teacher take too."""
    return run | {option: seeded(run[option], seed) for option in EARLIER_RUNS if option in run} | {"seed": seed}


def metrics(folder: Path) -> list[Record]:
    """A run's figures for each epoch or round."""
    return list(map(json.loads, (folder / "metrics.jsonl").read_text(encoding="utf-8").splitlines()))


def outcome(result: attacks.EnsembleResult) -> Record:
    return {"accuracy": result.accuracy, "warnings": [finding.name for finding in result.warnings]}


def earlier_runs(run: Options) -> list[Options]:
    """All that the run starts or learns from, directly or through others. Each comes once, and after its own."""
    given = [each for name in EARLIER_RUNS if name in run for each in (*earlier_runs(run[name]), run[name])]
    return [earlier for index, earlier in enumerate(given) if earlier not in given[:index]]


_load = functools.lru_cache(maxsize=2)(training.load)


@functools.lru_cache(maxsize=2)
def _splits(source: str, seed: int, validation: float, image_size: int | None) -> data.Dataset:
    return data.load(source, seed=seed, validation=validation, image_size=image_size)


@functools.cache
def _fingerprint(source: str, image_size: int | None) -> str:
    return fingerprint(_splits(source, 0, 0.1, image_size))

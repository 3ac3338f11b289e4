"""Trains, tunes and attacks the arms of a study. Studies share the runs that coincide."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from experiments.gtsono.studies import Radius, Study
from experiments.gtsono.timing import epoch_seconds
from experiments.records import FORMAT_VERSION, Record, digest, recorded
from experiments.runs import Options, Runs
from robustlr import attacks, optim, training
from robustlr.data import channel_statistics
from robustlr.ode import out_of_steps
from robustlr.optim import game_states
from robustlr.training import make_plan

FINE_STEPS = 16

_PGD = functools.partial(attacks.pgd, steps=20)
# Each attack's ensemble, and the steps of the fine solver if it goes through that.
ATTACKS: dict[str, tuple[Any, int | None]] = {
    "PGD-20": ([_PGD], None),
    "CW": ([functools.partial(attacks.pgd, steps=20, loss="margin")], None),
    "Square": (["square"], None),
    "AutoAttack": ("standard", None),
    "PGD-20, fine solver": ([_PGD], FINE_STEPS),
}


@dataclasses.dataclass
class Runner:
    """Each method gives None, or leaves out, what is unfinished."""

    study: Study
    runs: Runs
    _functions: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def chosen(self, candidates: list[Options]) -> Options | None:
        runs = [self._run(candidate, 0) for candidate in candidates]
        if len(finished := list(filter(None, map(self._trained, runs)))) < len(runs):
            return None
        scores = [self._score(*pair) for pair in zip(runs, finished, strict=True)]
        return None if None in scores else max(zip(candidates, scores, strict=True), key=lambda pair: pair[1] or ())[0]

    def seeds(self, candidate: Options) -> list[Record]:
        """Each seed's record of training, with the `attacks` at each radius. One that diverged has none."""
        records = []
        for seed in range(self.study.seeds):
            if record := self._trained(run := self._run(candidate, seed)):
                radii = () if self.study.choose == "speed" or record["diverged"] else self.study.radii
                found = [self._attacked(run, radius) for radius in radii]
                records += [record | {"attacks": found}] if all(found) else []
        return records

    def attack_names(self) -> list[str]:
        return [name for name in ATTACKS if not (self.study.gradients_only and name in ("Square", "AutoAttack"))]

    def epoch_seconds(self, candidates: dict[str, Options]) -> dict[str, float] | None:
        """Each arm's time for an epoch's steps alone, taken in turns."""
        runs = {arm: self._run(candidate, 0) for arm, candidate in candidates.items()}

        def measure() -> Record:
            configs = {arm: self.runs.config(run) for arm, run in runs.items()}
            return {"format_version": FORMAT_VERSION, "seconds": epoch_seconds(configs)}

        name = f"{self.study.dataset}-times-{digest(list(map(self.runs.name, runs.values())))}"
        timed = recorded(self.runs.out, name, measure, work=self.runs.work)
        return timed["seconds"] if timed else None

    def radii(self, radius: Radius) -> tuple[float, float]:
        """In pixels, and in standard deviations."""
        pixels = radius.value * self._deviation if radius.standardised else radius.value
        return pixels, pixels / self._deviation

    def _score(self, run: Options, record: Record) -> tuple[float, ...] | None:
        if record["diverged"]:
            return (-np.inf,)
        if self.study.choose == "speed":
            return -(epochs_to(self.study.target_loss, record) or np.inf), -record["losses"][-1]
        if self.study.choose == "clean":
            return record["validation_accuracy"], -record["validation_loss"]
        eps = self.radii(self.study.radii[0])[0]

        def measure() -> Record:
            examples = self.runs.splits(run).validation.take(slice(1024))
            result = self.runs.attack(run, examples, eps=eps, ensemble=[_PGD], model=self._model(run))
            return {"accuracy": result.accuracy}

        attacked = self.runs.recorded(run, f"validation-{eps:.4g}", measure)
        return (attacked["accuracy"], record["validation_accuracy"]) if attacked else None

    def _trained(self, run: Options) -> Record | None:
        def measure() -> Record:
            record = {"options": run, "diverged": False}
            try:
                report, epochs = self.runs.report(run), self.runs.epochs(run)
            except (FloatingPointError, RuntimeError, ValueError) as error:
                if not isinstance(error, FloatingPointError) and not out_of_steps(error):
                    raise
                return record | {"diverged": True}
            record |= {name: report[name] for name in ("clean_accuracy", "validation_accuracy", "environment")}
            return record | {
                "validation_loss": epochs[-1]["validation_loss"],
                "parameters": report["compression"]["parameters"],
                "adversary_parameters": _adversary_size(self.runs.config(run)),
                "losses": [round(epoch["loss"], 4) for epoch in epochs],
                "seconds": [epoch["seconds"] for epoch in epochs],
            }

        return self.runs.recorded(run, None, measure)

    def _attacked(self, run: Options, radius: Radius) -> Record | None:
        eps, count = self.radii(radius)[0], self.study.examples

        def measure() -> Record:
            examples = self.runs.sample(run, "test", count)
            results = {
                name: self.runs.attack(run, examples, eps=eps, ensemble=ensemble, model=self._model(run, steps))
                for name, (ensemble, steps) in ATTACKS.items()
                if name in self.attack_names()
            }
            clean, attacked = (jnp.asarray(x[:256]) for x in (examples.inputs(), results["PGD-20"].adversarial))
            similarity = attacks.feature_similarity(*self._model(run), clean, attacked)
            return {
                "accuracy": {name: result.accuracy for name, result in results.items()},
                "worst_case": float(np.all([result.robust for result in results.values()], axis=0).mean()),
                "warnings": sorted({finding.name for result in results.values() for finding in result.warnings}),
                "similarity": [float(similarity.attacked), float(similarity.unrelated)],
            }

        return self.runs.recorded(run, f"test-{eps:.4g}-{count}" + "-gradients" * self.study.gradients_only, measure)

    def _model(self, run: Options, rk4_steps: int | None = None) -> tuple[Any, Any]:
        """The arms of one seed differ only in their parameters, so they share a function and its compiled attacks."""
        self.runs.report(run)
        model = training.load(self.runs.folder(run), rk4_steps=rk4_steps)
        return self._functions.setdefault((run["seed"], rk4_steps), model.apply_fn), model.params

    def _run(self, candidate: Options, seed: int) -> Options:
        radius = {"eps": self.radii(self.study.radii[0])[0]} if "adversarial" in self.study.options else {}
        return self.study.options | radius | candidate | {"seed": seed}

    @functools.cached_property
    def _deviation(self) -> float:
        return float(channel_statistics(self.runs.splits({"seed": 0}).train)[1].mean())


def epochs_to(loss: float, record: Record) -> int | None:
    """The first epoch whose mean training loss is that low."""
    return next((epoch for epoch, mean in enumerate(record["losses"], 1) if mean <= loss), None)


def _adversary_size(config: training.Config) -> int:
    state = make_plan(config).state_template()
    if not game_states(state.optimizer_state):
        return 0
    params, optimizer_state = optax.tree.ones_like((state.params, state.optimizer_state))
    return sum(int(np.count_nonzero(v)) for v in jax.tree.leaves(optim.adversary(optimizer_state, params)))

"""Trains neural ODEs with each optimizer, attacks them, and writes each study's table and plot.

python -m experiments.gtsono.accuracy --scale cpu --data mnist=mnist.npz --out runs/gtsono
"""

import dataclasses
import functools
import io
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

from experiments.gtsono import plots
from experiments.gtsono.studies import SCALES, Radius, Study
from experiments.harness.names import digest
from experiments.harness.records import Record
from experiments.harness.runs import PGD_20, Options, Runs, seeded
from experiments.harness.studies import Results, Row, run_studies
from experiments.harness.tables import (
    Table,
    column,
    diagnostic,
    listed,
    mean_minutes,
    median_and_range,
    percentages,
)
from experiments.harness.timing import in_turns
from experiments.harness.trainer import Stepper, state_shapes
from experiments.harness.trials import Score, Trials
from robustlr import attacks, data, optim, training
from robustlr.data import channel_statistics
from robustlr.optim import game_states
from robustlr.store import write_whole

FINE_STEPS = 16
_TIMED_STEPS, _ROUNDS = 100, 5

# Each attack's ensemble, and the steps of the fine solver if it goes through that.
ATTACKS: dict[str, tuple[Any, int | None]] = {
    "PGD-20": ([PGD_20], None),
    "CW": ([functools.partial(attacks.pgd, steps=20, loss="margin")], None),
    "Square": (["square"], None),
    "AutoAttack": ("standard", None),
    "PGD-20, fine solver": ([PGD_20], FINE_STEPS),
}


@dataclasses.dataclass
class GTSONO(Trials):
    study: Study
    _functions: dict[Any, Any] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def runs(self) -> Runs:
        dataset, workspace = self.study.dataset, self.workspace
        if workspace.sources[dataset] == "digits":
            sources = {dataset: _digits_split_once(workspace.folder("digits.npz"))}
            workspace = dataclasses.replace(workspace, sources=sources)
        return Runs(workspace, dataset, "optimizer")

    def results(self) -> Results:
        results = super().results()
        self.epoch_seconds()  # The tables only read it.
        return results

    def chosen(self, row: Row, seed: int = 0) -> Options | None:
        radius = {"eps": self.radii(self.study.radii[0])[0]} if "adversarial" in self.study.options else {}
        return self.best([self.study.options | radius | candidate for candidate in row.candidates], 0)

    def tested(self, run: Options) -> Record | None:
        """The `attacks` at each radius."""
        found = [self._attacked(run, radius) for radius in self.study.radii if self.study.choose != "speed"]
        return {"attacks": found} if all(found) else None

    def attack_names(self) -> list[str]:
        return [name for name in ATTACKS if not (self.study.gradients_only and name in ("Square", "AutoAttack"))]

    def epoch_seconds(self) -> dict[str, float]:
        """In a study of speed, each row's time for an epoch's steps, without compilation and validation."""
        chosen = {row.label: best for row in self.study.rows if (best := self.chosen(row))}
        if self.study.choose != "speed" or len(chosen) < len(self.study.rows):
            return {}
        runs = [seeded(options, 0) for options in chosen.values()]

        def measure() -> Record:
            steppers = [Stepper(self.runs.config(run)) for run in runs]
            rounds = in_turns([stepper.timed(_TIMED_STEPS) for stepper in steppers], 1 + _ROUNDS)[:, 1:]
            seconds = np.median(rounds, 1) / _TIMED_STEPS * [stepper.steps_per_epoch for stepper in steppers]
            return {"seconds": dict(zip(chosen, seconds.tolist(), strict=True))}

        name = f"{self.study.dataset}-times-{digest(list(map(self.runs.name, runs)))}"
        timed = self.workspace.recorded(name, measure)
        return timed["seconds"] if timed else {}

    def radii(self, radius: Radius) -> tuple[float, float]:
        """In pixels, and in standard deviations."""
        pixels = radius.value * self._deviation if radius.standardised else radius.value
        return pixels, pixels / self._deviation

    def score(self, run: Options, trained: Record) -> Score | None:
        if self.study.choose == "speed":
            return -(epochs_to(self.study.target_loss, trained) or np.inf), -trained["losses"][-1]
        if self.study.choose == "clean":
            return trained["validation_accuracy"], -trained["validation_loss"]
        eps = self.radii(self.study.radii[0])[0]

        def measure() -> Record:
            examples = self.runs.splits(run).validation.take(slice(1024))
            result = self.runs.attack(run, examples, eps=eps, ensemble=[PGD_20], model=self._model(run))
            return {"accuracy": result.accuracy}

        attacked = self.runs.recorded(run, f"validation-{eps:.4g}", measure)
        return (attacked["accuracy"], trained["validation_accuracy"]) if attacked else None

    def trained(self, run: Options) -> Record | None:
        def describe(report: Record) -> Record:
            epochs = self.runs.epochs(run)
            return {
                **{name: report[name] for name in ("clean_accuracy", "validation_accuracy")},
                "validation_loss": epochs[-1]["validation_loss"],
                "parameters": report["compression"]["parameters"],
                "adversary_parameters": _adversary_size(self.runs.config(run)),
                "losses": [round(epoch["loss"], 4) for epoch in epochs],
                "seconds": column(epochs, "seconds"),
            }

        return self.runs.trained(run, None, describe)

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
        model = self.runs.model(run, rk4_steps)
        return self._functions.setdefault((run["seed"], rk4_steps), model.apply_fn), model.params

    @functools.cached_property
    def _deviation(self) -> float:
        return float(channel_statistics(self.runs.splits({"seed": 0}).train)[1].mean())

    def tables(self, results: Results) -> dict[str, Table]:
        settings = [
            [row.label, ", ".join(f"{name} {best[name]}" for name in row.candidates[0])]
            for row in self.study.rows
            if (best := self.chosen(row))
        ]
        table = self._speed(results) if self.study.choose == "speed" else self._robustness(results)
        return {"": table, "-settings": (["Optimizer", "Chosen"], settings)}

    def figures(self, results: Results) -> dict[str, Figure]:
        if self.study.choose == "speed":
            return {"": plots.losses(results, self.study.target_loss)}
        eps = self.radii(self.study.radii[0])[0]
        return {"": plots.robust_against_clean(results, eps, weak=self.study.gradients_only)}

    def _speed(self, results: Results) -> Table:
        study, seconds, rows = self.study, self.epoch_seconds(), []
        for arm, records in results:
            reached = [epochs for record in records if (epochs := epochs_to(study.target_loss, record))]
            epochs_text = median_and_range(reached, 0) if reached else ""
            time = median_and_range([n * seconds[arm.label] for n in reached], 2) if reached and seconds else ""
            accuracy = percentages(column(records, "clean_accuracy"))
            rows.append([arm.label, f"{len(reached)} of {len(records)}", epochs_text, time, accuracy])
        return ["Optimizer", f"Seeds that reach {study.target_loss:g}", "Epochs", "Seconds", "Test %"], rows

    def _robustness(self, results: Results) -> Table:
        study, rows = self.study, []
        header = ["Optimizer", "Radius in pixels", "Standardised", diagnostic("Published PGD-20 %"), "Seeds", "Test %"]
        header += [
            *(f"{name} %" if name == "AutoAttack" else diagnostic(f"{name} %") for name in self.attack_names()),
            diagnostic("Worst case %") if study.gradients_only else "Worst case %",
            "Cosine: attacked, unrelated",
            "Warnings",
        ]
        header += ["Parameters, with the adversary's", "Minutes"]
        labels = [arm.label for arm in study.rows]
        for index, radius in enumerate(study.radii):
            radii = [f"{value:.3g}" for value in self.radii(radius)]
            published = {name: figures.get(radius.value, "") for name, figures in study.published.items()}
            for arm, records in results:
                found = column(records, "attacks", index)
                cosines = zip(*column(found, "similarity"), strict=True)
                row = [arm.label, *radii, published.get(arm.label, ""), str(len(records))]
                row += [percentages(column(records, "clean_accuracy"))]
                row += [percentages(column(found, "accuracy", name)) for name in self.attack_names()]
                row += [
                    percentages(column(found, "worst_case")),
                    ", ".join(f"{statistics.mean(values):.2f}" for values in cosines),
                    listed(name for result in found for name in result["warnings"]),
                    f"{records[0]['parameters'] + records[0]['adversary_parameters']:,}",
                    mean_minutes(map(sum, column(records, "seconds"))),
                ]
                rows.append(row)
            rows += [[f"{name} (quoted)", *radii, figure] for name, figure in published.items() if name not in labels]
        return header, rows


def epochs_to(loss: float, record: Record) -> int | None:
    """The first epoch whose mean training loss is that low."""
    return next((epoch for epoch, mean in enumerate(record["losses"], 1) if mean <= loss), None)


def _digits_split_once(path: Path) -> str:
    """A run's seed would choose the test images too, and those of one seed would help to tune the others."""
    if not path.exists():
        digits, content = data.load("digits", validation=0), io.BytesIO()
        np.savez(content, x_train=digits.train.x, y_train=digits.train.y, x_test=digits.test.x, y_test=digits.test.y)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, content.getvalue())
    return str(path)


def _adversary_size(config: training.Config) -> int:
    state = state_shapes(config)
    if not game_states(state.optimizer_state):
        return 0
    params, optimizer_state = optax.tree.ones_like((state.params, state.optimizer_state))
    return sum(int(np.count_nonzero(v)) for v in jax.tree.leaves(optim.adversary(optimizer_state, params)))


def main(argv: Sequence[str] | None = None) -> None:
    run_studies(argv, __doc__, SCALES, "runs/gtsono", GTSONO)


if __name__ == "__main__":
    main()

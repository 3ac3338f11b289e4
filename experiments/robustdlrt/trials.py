"""Trains, tunes and attacks the rows of a study. Studies share the runs and the attacks that coincide."""

import dataclasses
import functools
import statistics
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from experiments.records import Record
from experiments.robustdlrt.studies import STRONG_EPS, Attack, Row, Study
from experiments.runs import Options, Runs
from robustlr import attacks, data, training
from robustlr.attacks import full_precision
from robustlr.data import channel_statistics

_BATCH = 50
_VALIDATION_EXAMPLES = 1000
_KEY = jax.random.key(0)
_AS_PUBLISHED: Options = {"quantize": True, "keep": "last"}
_CONDLR_PGD: Options = {"norm": "l2", "steps": 10, "random_start": "uniform-radius"}

# Each gives an attack for a radius and the channels' statistics. The first three take it in standard deviations.
ATTACKS: dict[str, Callable[[float, Any, Any], Callable[..., attacks.AttackResult]]] = {
    "l2-fgsm": lambda eps, mean, std: functools.partial(attacks.max_normalized_fgsm, eps=eps, std=std, **_AS_PUBLISHED),
    "jitter": lambda eps, mean, std: functools.partial(attacks.jitter, eps=eps, std=std, **_AS_PUBLISHED),
    "mixup": lambda eps, mean, std: functools.partial(attacks.mixup, eps=eps, mean=mean, std=std, **_AS_PUBLISHED),
    "l1-fgsm": lambda eps, *_: functools.partial(attacks.fgsm, norm="linf", eps=eps, keep="last"),
    "l2-pgd": lambda eps, *_: functools.partial(attacks.pgd, eps=eps, step_size=eps / 8, **_CONDLR_PGD),
}
ATTACKS["black-box"] = ATTACKS["l2-fgsm"]


@dataclasses.dataclass
class Runner:
    """Each method gives None, or leaves out, what is unfinished."""

    study: Study
    runs: Runs

    def seeds(self, row: Row) -> list[Record]:
        """Each seed's record of training, with its `strong` accuracy and its `attacked` ones, unless it `diverged`."""
        records = []
        for seed in range(self.study.setting.seeds):
            if (options := self._chosen(row, seed if self.study.setting.resplit else 0)) is None:
                continue
            run = options | {"seed": seed}
            if (trained := self._trained(run)) and trained.get("diverged"):
                records.append(trained)
            elif trained and (strong := self._evaluated(run, "test")):
                attacked = [self._attacked(run, attack) for attack in self.study.attacks]
                records += [trained | {"strong": strong, "attacked": attacked}] if all(attacked) else []
        return records

    def _chosen(self, row: Row, seed: int) -> Options | None:
        if len(row.candidates) == 1:
            return row.candidates[0]
        scores = [score for run in row.candidates if (score := self._score(run | {"seed": seed})) is not None]
        return row.candidates[np.argmax(scores)] if len(scores) == len(row.candidates) else None

    def _score(self, run: Options) -> float | None:
        if (trained := self._trained(run)) and trained.get("diverged"):
            return -np.inf
        attacked = trained and self._evaluated(run, "validation")
        return attacked["accuracy"] if attacked else None

    def _trained(self, run: Options) -> Record | None:
        def measure() -> Record:
            try:
                report = self.runs.report(run)
            except FloatingPointError:
                return {"options": run, "diverged": True}
            layers = [layer for layer in report["layers"] if layer["rank"]] or report["layers"]
            return {
                "options": run,
                "compression": report["compression"]["rate"],
                "clean": _accuracies(self.runs.model(run), self.runs.splits(run).test, lambda x, y: x),
                "epoch_seconds": statistics.median(epoch["seconds"] for epoch in self.runs.epochs(run)),
                "spectrum": {name: layers[len(layers) // 2][name] for name in ("path", "singular_values")},
                "environment": report["environment"],
            }

        return self.runs.recorded(run, "trained", measure)

    def _evaluated(self, run: Options, part: str) -> Record | None:
        """The strong attack on the test split, or PGD-20 on validation."""
        setting, tuning = self.study.setting, part == "validation"

        def measure() -> Record:
            examples = self.runs.sample(run, part, _VALIDATION_EXAMPLES if tuning else setting.examples)
            ensemble = [functools.partial(attacks.pgd, steps=20)] if tuning else setting.strong
            result = self.runs.attack(run, examples, eps=STRONG_EPS, ensemble=ensemble)
            return {"accuracy": result.accuracy, "warnings": [finding.name for finding in result.warnings]}

        return self.runs.recorded(run, part if tuning else f"{setting.strong}-{setting.examples}", measure)

    def _attacked(self, run: Options, attack: Attack) -> Record | None:
        first, count = self.study.rows[0].candidates[0] | {"seed": run["seed"]}, self.study.setting.examples
        origin = first if attack.name == "black-box" else run

        def measure() -> Record:
            source, examples = self.runs.model(origin), self.runs.sample(run, "test", count)
            method = ATTACKS[attack.name](attack.eps, *channel_statistics(self.runs.splits(run).train))
            craft = jax.jit(lambda params, x, y: method(_KEY, source.apply_fn, params, x, y).adversarial)
            return _accuracies(self.runs.model(run), examples, functools.partial(craft, source.params))

        if not (trained := self._trained(origin)) or trained.get("diverged"):
            return None
        return self.runs.recorded(run, f"{attack.name}-{attack.eps:g}-{count}", measure)


@full_precision
def _accuracies(model: training.Trained, examples: data.Split, change: Callable[..., Any]) -> Record:
    """Top-1 and top-5, on the inputs that `change(x, y)` gives."""
    places = []
    for start in range(0, len(examples), _BATCH):
        batch = examples.take(slice(start, start + _BATCH))
        order = np.argsort(-np.asarray(model(change(batch.inputs(), batch.y))), kind="stable")
        places += (order == batch.y[:, None]).argmax(1).tolist()
    return {f"top{k}": float(np.mean(np.array(places) < k)) for k in (1, 5)}

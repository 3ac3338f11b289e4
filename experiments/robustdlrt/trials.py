"""Trains, tunes and attacks the rows of a study. Studies share the runs and the attacks that coincide."""

import dataclasses
import functools
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from experiments.records import Record, digest, recorded
from experiments.robustdlrt.studies import STRONG_EPS, Attack, Options, Row, Study
from robustlr import attacks, data, training
from robustlr.data._dataset import channel_statistics, fingerprint

FORMAT_VERSION = 1
_BATCH = 50
_VALIDATION_EXAMPLES = 1000
_KEY = jax.random.key(0)
_AS_PUBLISHED: Options = {"quantize": True, "keep": "last"}

# Each gives an attack for a radius and the channels' statistics. The first three take it in standard deviations.
ATTACKS: dict[str, Callable[[float, Any, Any], Callable[..., attacks.AttackResult]]] = {
    "l2-fgsm": lambda eps, mean, std: functools.partial(attacks.max_normalized_fgsm, eps=eps, std=std, **_AS_PUBLISHED),
    "jitter": lambda eps, mean, std: functools.partial(attacks.jitter, eps=eps, std=std, **_AS_PUBLISHED),
    "mixup": lambda eps, mean, std: functools.partial(attacks.mixup, eps=eps, mean=mean, std=std, **_AS_PUBLISHED),
    "l1-fgsm": lambda eps, *_: functools.partial(attacks.fgsm, norm="linf", eps=eps, keep="last"),
    "l2-pgd": lambda eps, *_: functools.partial(attacks.pgd, norm="l2", eps=eps, steps=10, step_size=eps / 8),
}
ATTACKS["black-box"] = ATTACKS["l2-fgsm"]


@dataclasses.dataclass
class Runner:
    """Each method gives None, or leaves out, what is unfinished."""

    study: Study
    source: str
    out: Path
    work: bool

    def seeds(self, row: Row) -> list[Record]:
        """Each seed's record of training, with its `strong` accuracy and its `attacked` ones."""
        if (options := self._chosen(row)) is None:
            return []
        records = []
        for seed in range(self.study.setting.seeds):
            run = options | {"seed": seed}
            if (trained := self._trained(run)) and (strong := self._evaluated(run, "test")):
                attacked = [self._attacked(run, attack) for attack in self.study.attacks]
                records += [trained | {"strong": strong, "attacked": attacked}] if all(attacked) else []
        return records

    def _chosen(self, row: Row) -> Options | None:
        if len(row.candidates) == 1:
            return row.candidates[0]
        runs = [candidate | {"seed": 0} for candidate in row.candidates]
        tried = [score for run in runs if (score := self._trained(run) and self._evaluated(run, "validation"))]
        return row.candidates[np.argmax([score["accuracy"] for score in tried])] if len(tried) == len(runs) else None

    def _trained(self, run: Options) -> Record | None:
        def measure() -> Record:
            folder, report = self._run(run)
            seconds = [json.loads(line)["seconds"] for line in (folder / "metrics.jsonl").read_text().splitlines()]
            layers = [layer for layer in report["layers"] if layer["rank"]] or report["layers"]
            test = self._dataset(run).test
            return {
                "options": run,
                "compression": report["compression"]["rate"],
                "clean": _accuracies(training.load(folder), test, lambda x, y: x),
                "epoch_seconds": statistics.median(seconds),
                "spectrum": {name: layers[len(layers) // 2][name] for name in ("path", "singular_values")},
                "environment": report["environment"],
            }

        return self._recorded(run, "trained", measure)

    def _evaluated(self, run: Options, part: str) -> Record | None:
        """The strong attack on the test split, or PGD-20 on validation."""
        setting, tuning = self.study.setting, part == "validation"

        def measure() -> Record:
            model, examples = self._model(run), self._examples(run, part)
            ensemble = [functools.partial(attacks.pgd, steps=20)] if tuning else setting.strong
            problem = model.apply_fn, model.params, examples.inputs(), examples.y
            result = training.evaluate(_KEY, *problem, norm="linf", eps=STRONG_EPS, ensemble=ensemble, progress=False)
            return {"accuracy": result.accuracy, "warnings": [finding.name for finding in result.warnings]}

        return self._recorded(run, part if tuning else f"{setting.strong}-{setting.examples}", measure)

    def _attacked(self, run: Options, attack: Attack) -> Record | None:
        first = self.study.rows[0].candidates[0] | {"seed": run["seed"]}
        origin = first if attack.name == "black-box" else run

        def measure() -> Record:
            source = self._model(origin)
            method = ATTACKS[attack.name](attack.eps, *channel_statistics(self._dataset(run).train))
            craft = jax.jit(lambda params, x, y: method(_KEY, source.apply_fn, params, x, y).adversarial)
            return _accuracies(self._model(run), self._examples(run, "test"), functools.partial(craft, source.params))

        name = f"{attack.name}-{attack.eps:g}-{self.study.setting.examples}"
        return self._trained(origin) and self._recorded(run, name, measure)

    def _recorded(self, run: Options, what: str, measure: Callable[[], Record]) -> Record | None:
        name = f"{self._name(run)}-{what}"
        return recorded(self.out, name, lambda: {"format_version": FORMAT_VERSION} | measure(), work=self.work)

    def _run(self, run: Options) -> tuple[Path, Record]:
        folder = self.out / "runs" / self._name(run)
        return folder, training.train(training.Config(data=self.source, attack_examples=0, **run), folder)

    def _model(self, run: Options) -> training.Trained:
        folder = self.out / "runs" / self._name(run)
        return _load(folder if (folder / "report.json").exists() else self._run(run)[0])

    def _examples(self, run: Options, part: str) -> data.Split:
        split = getattr(self._dataset(run), part)
        count = self.study.setting.examples if part == "test" else _VALIDATION_EXAMPLES
        return split.take(np.random.default_rng(0).permutation(len(split))[:count])

    def _dataset(self, run: Options) -> data.Dataset:
        return _dataset(self.source, run["seed"], run.get("validation", 0.1), run.get("image_size"))

    def _name(self, run: Options) -> str:
        settings = [_fingerprint(self.source, run.get("image_size")), sorted(run.items())]
        return f"{self.study.setting.dataset}-{run['method']}-{digest(settings)}"


def _accuracies(model: training.Trained, examples: data.Split, change: Callable[..., Any]) -> Record:
    """Top-1 and top-5, on the inputs that `change(x, y)` gives."""
    places = []
    for start in range(0, len(examples), _BATCH):
        batch = examples.take(slice(start, start + _BATCH))
        order = np.argsort(-np.asarray(model(change(batch.inputs(), batch.y))), kind="stable")
        places += (order == batch.y[:, None]).argmax(1).tolist()
    return {f"top{k}": float(np.mean(np.array(places) < k)) for k in (1, 5)}


_load = functools.lru_cache(maxsize=2)(training.load)


@functools.lru_cache(maxsize=2)
def _dataset(source: str, seed: int, validation: float, image_size: int | None) -> data.Dataset:
    return data.load(source, seed=seed, validation=validation, image_size=image_size)


@functools.cache
def _fingerprint(source: str, image_size: int | None) -> str:
    return fingerprint(_dataset(source, 0, 0.1, image_size))

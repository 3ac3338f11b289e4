"""Runs the studies of RobustDLRT's paper, and writes each one's table and plot.

python -m experiments.robustdlrt.accuracy --scale cpu --data ucmerced=photos/ --out runs/robustdlrt
"""

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

from experiments.harness.records import Record
from experiments.harness.runs import PGD_20, Options, outcome
from experiments.harness.studies import Results, Row, run_studies
from experiments.harness.tables import (
    Table,
    accuracy_with_warnings,
    column,
    diagnostic,
    listed,
    mean_and_spread,
    percentages,
)
from experiments.harness.trials import Score, Trials
from experiments.robustdlrt.plots import overview
from experiments.robustdlrt.studies import SCALES, STRONG_EPS, Attack, Study
from robustlr import attacks, data, training
from robustlr.attacks import LABELS, full_precision
from robustlr.data import channel_statistics
from robustlr.reports import radius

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


class RobustDLRT(Trials):
    study: Study

    def chosen(self, row: Row, seed: int) -> Options | None:
        return self.best(row.candidates, seed if self.study.setting.resplit else 0)

    def tested(self, run: Options) -> Record | None:
        """The `strong` accuracy, and the `attacked` ones of the table's own columns."""
        if not (strong := self._evaluated(run, "test")):
            return None
        attacked = [self._attacked(run, attack) for attack in self.study.attacks]
        spectra = {"spectra": self._spectra(run)} if self.study.spectra else {}
        return {"strong": strong, "attacked": attacked} | spectra if all([*attacked, *spectra.values()]) else None

    def score(self, run: Options, trained: Record) -> Score | None:
        attacked = self._evaluated(run, "validation")
        return (attacked["accuracy"],) if attacked else None

    def trained(self, run: Options) -> Record | None:
        def describe(report: Record) -> Record:
            layers = [layer for layer in report["layers"] if layer["rank"]] or report["layers"]
            return {
                "compression": report["compression"]["rate"],
                "clean": _accuracies(self.runs.model(run), self.runs.splits(run).test, lambda x, y: x),
                "epoch_seconds": statistics.median(epoch["seconds"] for epoch in self.runs.epochs(run)),
                "spectrum": {name: layers[len(layers) // 2][name] for name in ("path", "singular_values")},
            }

        return self.runs.trained(run, "trained", describe)

    def _spectra(self, run: Options) -> Record | None:
        """The medians over the hidden kernels, or over their cores."""

        def measure() -> Record:
            hidden = self.runs.report(run)["layers"][1:-1]
            return {
                "condition": statistics.median(layer["condition_number"] or math.inf for layer in hidden),
                "largest": statistics.median(layer["singular_values"][0] for layer in hidden),
            }

        return self.runs.recorded(run, "spectra", measure)

    def _evaluated(self, run: Options, part: str) -> Record | None:
        """The strong attack on the test split, or PGD-20 on validation."""
        setting, tuning = self.study.setting, part == "validation"

        def measure() -> Record:
            examples = self.runs.sample(run, part, _VALIDATION_EXAMPLES if tuning else setting.examples)
            ensemble = [PGD_20] if tuning else setting.strong if setting.strong in LABELS else [setting.strong]
            return outcome(self.runs.attack(run, examples, eps=STRONG_EPS, ensemble=ensemble))

        return self.runs.recorded(run, part if tuning else f"{setting.strong}-{setting.examples}", measure)

    def _attacked(self, run: Options, attack: Attack) -> Record | None:
        first, count = self.study.rows[0].candidates[0] | {"seed": run["seed"]}, self.study.setting.examples
        origin = first if attack.name == "black-box" else run

        def measure() -> Record:
            source, examples = self.runs.model(origin), self.runs.sample(run, "test", count)
            method = ATTACKS[attack.name](attack.eps, *channel_statistics(self.runs.splits(run).train))
            craft = jax.jit(lambda params, x, y: method(_KEY, source.apply_fn, params, x, y).adversarial)
            return _accuracies(self.runs.model(run), examples, functools.partial(craft, source.params))

        if not (trained := self.trained(origin)) or trained.get("diverged"):
            return None
        return self.runs.recorded(run, f"{attack.name}-{attack.eps:g}-{count}", measure)

    def description(self) -> str:
        return f"{self.study.description} Attacks are on up to {self.study.setting.examples:,} test images."

    def tables(self, results: Results) -> dict[str, Table]:
        study, large = self.study, self.study.dataset == "imagenet"
        header = ["Method", "Removed %", "Clean %", *(diagnostic(f"{name} {eps:g}") for name, eps in study.attacks)]
        strong = f"{name} ensemble" if (name := study.setting.strong) in LABELS else name.upper()
        header += [f"{strong} at Linf {radius(STRONG_EPS)}", "Beta or decay"]
        header += ["Seconds an epoch"] * large + ["Median condition number", "Median norm"] * study.spectra
        rows = []
        for row, records in results:
            rows.append(_ours(row.label, records, "top1")[: None if large else -1])
            if study.spectra:
                rows[-1] += [mean_and_spread(column(records, "spectra", key), 2) for key in ("condition", "largest")]
            rows += [_ours("top-5", records, "top5")[:-3]] * large
            rows += [["published", *(figure.strip("-") for figure in row.published.split())]] * bool(row.published)
        return {"": (header, rows)}

    def figures(self, results: Results) -> dict[str, Figure]:
        return {"": overview(results, self.study.attacks)}


@full_precision
def _accuracies(model: training.Trained, examples: data.Split, change: Callable[..., Any]) -> Record:
    """Top-1 and top-5, on the inputs that `change(x, y)` gives."""
    places = []
    for start in range(0, len(examples), _BATCH):
        batch = examples.take(slice(start, start + _BATCH))
        order = np.argsort(-np.asarray(model(change(batch.inputs(), batch.y))), kind="stable")
        places += (order == batch.y[:, None]).argmax(1).tolist()
    return {f"top{k}": float(np.mean(np.array(places) < k)) for k in (1, 5)}


def _ours(label: str, records: list[Record], top: str) -> list[str]:
    by_attack = zip(*([record["clean"], *record["attacked"]] for record in records), strict=True)
    strengths = {record["options"].get("beta") or record["options"].get("weight_decay") for record in records}
    return [
        label,
        percentages(column(records, "compression")),
        *(percentages(column(figures, top)) for figures in by_attack),
        accuracy_with_warnings(column(records, "strong")),
        listed(filter(None, strengths)),
        f"{statistics.mean(column(records, 'epoch_seconds')):.0f}",
    ]


def main(argv: Sequence[str] | None = None) -> None:
    run_studies(argv, __doc__, SCALES, "runs/robustdlrt", RobustDLRT)


if __name__ == "__main__":
    main()

"""Goes from training all factors at once to `dlrt`, a change at a time, and measures what each change costs.

python -m experiments.robustdlrt.ablation --data ucmerced=ucmerced64.npz --out runs/ablation
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import robustlr
from experiments.harness import plots, studies
from experiments.harness.names import digest
from experiments.harness.records import Record, whole_fingerprint
from experiments.harness.tables import Table, column, diagnostic, mean_and_spread, percentages
from experiments.robustdlrt.ladder import Rule, Strengths, Trainer
from robustlr import attacks, data, models
from robustlr._tree import PyTree
from robustlr.tasks import PHOTO_MODEL
from robustlr.weights import active_ranks, count_parameters, factors_in, layout_of

_EPS, _ATTACK_STEPS, _ATTACK_BATCH = 1 / 255, 10, 48
_ATTACK = f"PGD-{_ATTACK_STEPS} on the margin at Linf 1/255"


@dataclasses.dataclass(frozen=True)
class Rung:
    """One row. With `recomputed`, BatchNorm's statistics are taken again after the last truncation."""

    label: str
    rule: Rule
    strengths: Strengths = dataclasses.field(default_factory=Strengths)
    settle: float = 0.0
    recomputed: bool = False
    dataset: str = ""
    seeds: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Study(studies.Study):
    model: str
    rank: int
    epochs: int


_DLRT, _TRUNCATING = Rule("augmented"), Strengths(tolerance=0.1)
_RELATIVE = _TRUNCATING._replace(scale=3.0)
_SETTLE = 0.1  # As `train` has it.
_RUNGS = [
    Rung("All factors at once", Rule("trained")),
    Rung("At a third of the rate", Rule("trained"), Strengths(rate=1e-3)),
    Rung("Orthonormal after each step", Rule("orthonormal")),
    Rung("Frozen bases", Rule("frozen")),
    Rung("Augmented, moments reset", Rule("augmented", moments="reset")),
    Rung("Moments transported", _DLRT),
    Rung("Bases aligned", Rule("augmented", align=True)),
    Rung("Tolerance 0.1", _DLRT, _TRUNCATING),
    Rung("BatchNorm recomputed", _DLRT, _TRUNCATING, recomputed=True),
    Rung("Settled", _DLRT, _TRUNCATING, _SETTLE),
    Rung("Beta 0.075", _DLRT, _TRUNCATING._replace(beta=0.075), _SETTLE),
    Rung("Scale 3, fixed rank", _DLRT, Strengths(scale=3.0), _SETTLE),
    Rung("Scale 3", _DLRT, _RELATIVE, _SETTLE),
    Rung("Scale 3, beta 0.003", _DLRT, _RELATIVE._replace(beta=0.003), _SETTLE),
    Rung("Scale 3, beta 0.075", _DLRT, _RELATIVE._replace(beta=0.075), _SETTLE),
    Rung("Scale 3, decay 1", _DLRT, _RELATIVE._replace(decay=1.0), _SETTLE),
    Rung("Scale 3, fixed rank, cycles of 3", Rule("augmented", cycle=3), Strengths(scale=3.0), _SETTLE),
    Rung("Scale 3, fixed rank, cycles of 25", Rule("augmented", cycle=25), Strengths(scale=3.0), _SETTLE),
]
_CHECK = Study("A check of the script.", "digits", [_RUNGS[2], _RUNGS[8]], model="mlp", rank=4, epochs=1)
_PHOTOS = Study("A pretrained ResNet-18 on UC Merced.", "ucmerced", _RUNGS, 3, model=PHOTO_MODEL, rank=48, epochs=4)
SCALES = {"smoke": {"ablation": _CHECK}, "cpu": {"ablation": _PHOTOS}}


class Ablation(studies.Runner):
    study: Study

    def records(self, row: Rung, seeds: range) -> list[Record | None]:
        study = self.study
        settings = [whole_fingerprint(self.runs.source), study.model, study.rank, study.epochs]
        name = digest([*settings, vars(row.rule), row.strengths, row.settle, row.recomputed])
        measure = functools.partial(self._measured, row)
        return [self.workspace.recorded(f"ablation-{name}-seed{n}", functools.partial(measure, n)) for n in seeds]

    def description(self) -> str:
        study = self.study
        return (
            f"{study.description} Rank {study.rank}, {study.epochs} epochs; figures are on the validation split. "
            "Seeds change only the order of the examples."
        )

    def tables(self, results: studies.Results) -> dict[str, Table]:
        header = ["Training", "Removed %", "The kernels moved by", "Clean %", diagnostic(f"{_ATTACK} %")]
        return {"": (header, [_cells(row, records) for row, records in results])}

    def figures(self, results: studies.Results) -> dict[str, Figure]:
        figure, panels = plots.panels(2, size=(11, 4.6))
        for axes, (key, label) in zip(panels, {"clean": "Clean", "attacked": diagnostic(_ATTACK)}.items(), strict=True):
            for index, (row, records) in enumerate(results):
                points = column(records, "movement"), 100 * np.array(column(records, key))
                axes.plot(*points, "os"[index // 10 % 2], label=row.label)
            axes.set(xlabel="How far the median kernel moved, over its norm", ylabel=f"{label}, %")
        return {"": figure}

    @functools.cached_property
    def _dataset(self) -> data.Dataset:
        return data.load(self.runs.source, seed=0, validation=0.2)

    @functools.cached_property
    def _trainer(self) -> Trainer:
        study, dataset = self.study, self._dataset
        network = models.build(jax.random.key(0), study.model, dataset.input_shape, len(dataset.classes))
        return Trainer(network, dataset.train, study.rank, study.epochs)

    def _measured(self, row: Rung, seed: int) -> Record:
        trainer, split = self._trainer, self._dataset.validation
        params, rest = _fit(trainer, row.rule, row.strengths, row.settle, seed)
        model = params, trainer.statistics(params, rest) if row.recomputed else rest
        batches = (split.take(slice(at, at + _ATTACK_BATCH)) for at in range(0, len(split), _ATTACK_BATCH))
        clean, attacked = np.hstack([_held(trainer, model, batch.inputs(), batch.y) for batch in batches]).mean(1)
        removed = _removed(trainer.network.params, params)
        return {"removed": removed, "movement": trainer.movement(params), "clean": clean, "attacked": attacked}


_fit = functools.lru_cache(maxsize=3)(Trainer.fit)


@jax.jit(static_argnums=0)
def _held(trainer: Trainer, model: PyTree, x: jax.Array, y: jax.Array) -> jax.Array:
    """Which examples are right as they are, and which under attack."""

    def logits(model: PyTree, x: jax.Array) -> jax.Array:
        return robustlr.factored(trainer.network.infer)(*model, x)

    attack = functools.partial(attacks.pgd, norm="linf", eps=_EPS, steps=_ATTACK_STEPS, loss="margin")
    return jnp.stack([logits(model, x).argmax(-1) == y, attack(jax.random.key(0), logits, model, x, y).robust])


def _removed(dense: PyTree, params: PyTree) -> float:
    weights = factors_in(params).values()
    saved = sum(np.prod(w.shape) - count_parameters(layout_of(w), *active_ranks(w).tolist()) for w in weights)
    return float(saved / sum(leaf.size for leaf in jax.tree.leaves(dense)))


def _cells(row: Rung, records: list[Record]) -> list[str]:
    removed, clean, attacked = (percentages(column(records, key)) for key in ("removed", "clean", "attacked"))
    return [row.label, removed, mean_and_spread(column(records, "movement"), 2), clean, attacked]


def main(argv: Sequence[str] | None = None) -> None:
    studies.run_studies(argv, __doc__, SCALES, "runs/ablation", Ablation)


if __name__ == "__main__":
    main()

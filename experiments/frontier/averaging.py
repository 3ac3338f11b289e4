"""Whether a preset would gain from `optim.average`. One training gives its last weights and all their averages.

python -m experiments.frontier.averaging --data cifar10=cifar10/ ucmerced=ucmerced64.npz --out runs/averaging
"""

import dataclasses
import functools
import shutil
from collections.abc import Callable, Sequence
from typing import Any

import jax
from matplotlib.figure import Figure

from experiments.frontier.accuracy import TUNING_ATTACK, interval_cell, outcome_by_example
from experiments.frontier.studies import AVERAGED, TUNING, Study
from experiments.harness.records import Record
from experiments.harness.runs import Options, seeded
from experiments.harness.studies import Results, Row, Runner, run_studies
from experiments.harness.tables import Table, column, diagnostic, percentages
from robustlr import factored, optim, training
from robustlr._tree import PyTree
from robustlr.store import run_to_end

_SPANS = 0.02, 0.1, 0.3  # Over this share of the steps, the past fades by e.
_EVERY = 5


@dataclasses.dataclass(frozen=True)
class Watched(training.Plan):
    """Its step also averages the parameters and BatchNorm's statistics, which leaves the training as it is."""

    seen: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def step(self, ledger: Any = None) -> Callable[..., training.TrainState]:
        step = super().step(ledger)

        def watched(state: training.TrainState, key: jax.Array, index: int, *rest: Any) -> training.TrainState:
            state = self.seen["last"] = step(state, key, index, *rest)
            if (self.steps - 1 - index) % _EVERY == 0:
                model = state.params, state.model_state
                for span in _SPANS:
                    self.seen[span] = _taken_in(max(1 - _EVERY / (span * self.steps), 0), model, self.seen.get(span))
            return state

        return watched

    def models(self) -> list[tuple[PyTree, PyTree]]:
        """The last one and then the averages, all at the same ranks."""
        last = self.seen["last"]
        models = [(last.params, last.model_state), *(self.seen[span].average for span in _SPANS)]
        return [(self.compacted(dataclasses.replace(last, params=params)), rest) for params, rest in models]


@jax.jit
def _taken_in(decay: float, model: PyTree, state: Any) -> Any:
    averager = optim.average(decay)
    return averager.update(model, state or averager.init(model))[1]


class Averaging(Runner):
    study: Study

    def records(self, row: Row, seeds: range) -> list[Record | None]:
        runs = [seeded(row.options, seed) for seed in seeds]
        return [self.runs.recorded(run, "averages", functools.partial(self._measured, run)) for run in runs]

    def description(self) -> str:
        return f"{self.study.description} Figures are on up to {self.study.examples:,} validation images."

    def tables(self, results: Results) -> dict[str, Table]:
        header = ["Training", "The average spans", "Clean %", diagnostic(f"{TUNING} %")]
        header += ["Its gain, with a paired 95% interval"]
        rows = []
        for row, records in results:
            for index, span in enumerate((0, *_SPANS)):
                own = column(records, "models", index)
                figures = (percentages(column(own, name)) for name in ("clean", "accuracy"))
                gain = interval_cell(own, column(records, "models", 0)) if span else ""
                rows.append([row.label, f"{span:.0%} of the steps" if span else "The last step", *figures, gain])
        return {"": (header, rows)}

    def figures(self, results: Results) -> dict[str, Figure]:
        return {}

    def _measured(self, run: Options) -> Record:
        """A checkpoint has no averages, so an interrupted training starts again. A finished one serves `accuracy`."""
        folder, seen = self.workspace.folder(f"{self.runs.name(run)}-watched"), dict[Any, Any]()
        shutil.rmtree(folder, ignore_errors=True)

        def make_plan(*given: Any) -> Watched:
            plan = training.make_plan(*given)
            return Watched(**{field.name: getattr(plan, field.name) for field in dataclasses.fields(plan)}, seen=seen)

        config = self.runs.ready(run)
        options: Options = {"secret": None, "progress": True, "tensorboard": False}
        run_to_end("train", config, folder, make_plan=make_plan, finish=training.finish, **options)
        if not self.runs.folder(run).exists():
            shutil.copytree(folder, self.runs.folder(run))
        plan, examples = make_plan(config), self.runs.sample(run, "validation", self.study.examples)
        infer = factored(plan.network.infer)

        def logits(model: PyTree, x: jax.Array) -> jax.Array:
            return infer(*model, x)

        def figures(model: PyTree) -> Record:
            result = self.runs.attack(run, examples, eps=self.study.eps, ensemble=TUNING_ATTACK, model=(logits, model))
            return outcome_by_example(result) | {"options": run, "clean": result.accuracies["clean"]}

        return {"models": list(map(figures, plan.models()))}


def main(argv: Sequence[str] | None = None) -> None:
    run_studies(argv, __doc__, AVERAGED, "runs/averaging", Averaging)


if __name__ == "__main__":
    main()

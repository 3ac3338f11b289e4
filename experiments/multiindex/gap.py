"""How much of the gap between a constant and the floor the two-phase fit closes."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import optax
from matplotlib.figure import Figure

from experiments.harness import plots
from experiments.harness.records import Record, Workspace
from experiments.harness.tables import Table, column, mean_and_spread, percentages
from experiments.multiindex.study import Records, Study, held_out, plot_bounds
from robustlr import multiindex

LEARNERS: dict[str, Callable[..., jax.Array]] = {
    "sgd": multiindex.sgd_features,
    "plain-sgd": functools.partial(multiindex.sgd_features, optimizer=optax.sgd(0.01), steps=5000, resample=False),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gap(Study):
    links: tuple[str, ...] = "relu", "tanh", "he2"
    learners: tuple[str, ...] = "known", *LEARNERS
    eps: float = 0.5
    repeats: int = 3
    d: int = 100
    examples: int = 20_000  # For each phase.
    test_examples: int = 10_000

    @property
    def description(self) -> str:
        return (
            f"`two_phase` with its defaults at radius {self.eps:g} and d = {self.d}, on {self.examples:,} examples a "
            f"phase, under the strong attack on {self.test_examples:,} test points. `plain-sgd` has the authors' "
            "optimizer, and keeps every row. Each repeat has its own teacher and test points."
        )

    def cases(self) -> Iterable[tuple[Any, ...]]:
        return itertools.product(self.links, self.learners)

    def measure(self, workspace: Workspace, *job: Any) -> Record:
        link, learner, seed = job
        teacher_key, test_key, data_key, row_key, key = jax.random.split(jax.random.key(seed), 5)
        teacher = multiindex.teacher(teacher_key, link, d=self.d)
        test, known = held_out(test_key, teacher, self.test_examples, self.eps), learner == "known"
        x, y = teacher.sample(data_key, self.examples * (1 if known else 2))
        rows = multiindex.spread_features(row_key, teacher.directions) if known else None
        network = _fitted(key, x, y, rows, self.eps, learner)
        risk = test.risk(network)
        return {
            "risk": risk,
            "exact_risk": test.risk(network, "exact") if known else None,
            "floor": test.floor,
            "constant": test.constant,
            "closed": test.closed(risk),
            "alignment": float(multiindex.alignment(network.W, teacher.directions).mean),
        }

    def table(self, records: Records) -> Table:
        rows = [
            [
                *key,
                str(len(group)),
                *(mean_and_spread(column(group, name)) for name in ("alignment", "risk")),
                mean_and_spread(column(group, "exact_risk")) if key[1] == "known" else "",
                *(mean_and_spread(column(group, name)) for name in ("floor", "constant")),
                percentages(column(group, "closed")),
            ]
            for key, group in records.items()
        ]
        return ["Link", "Features", "Repeats", "Alignment", "Risk", "Exact", "Floor", "Constant", "Gap closed %"], rows

    def plot(self, records: Records) -> Figure:
        figure, (axes,) = plots.panels()
        for (link, learner), group in records.items():
            index = self.learners.index(learner)
            places = [self.links.index(link) + 0.15 * (index - (len(self.learners) - 1) / 2)] * len(group)
            axes.plot(places, [100 * record["closed"] for record in group], "o", color=f"C{index}", label=learner)
        plot_bounds(axes, 100, 0)
        axes.set_xticks(range(len(self.links)), self.links)
        axes.set(title=f"The two-phase fit at radius {self.eps:g}", ylabel="Gap closed, %")
        return figure


@functools.partial(jax.jit, static_argnums=(4, 5))
def _fitted(key: jax.Array, x: jax.Array, y: jax.Array, rows: jax.Array | None, eps: float, learner: str) -> Any:
    return multiindex.two_phase(key, x, y, eps=eps, features=LEARNERS[learner] if rows is None else rows).network

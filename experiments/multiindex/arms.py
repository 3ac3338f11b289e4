"""The authors' experiment: adversarial training from a random start, and from known or learned features."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

from experiments.harness import plots
from experiments.harness.records import Record, Workspace
from experiments.harness.tables import Table, column, diagnostic, mean_and_spread
from experiments.multiindex.study import Records, Study, held_out, plot_bounds
from robustlr import multiindex

ARMS = "full", "known-frozen", "known-tuned", "unknown-frozen", "unknown-tuned"
# From the saved outputs of the authors' notebook, in the order of ARMS: the mean and the deviation of 3 repeats.
PUBLISHED = {
    "relu": ((0.344, 0.005), (0.227, 0.016), (0.228, 0.021), (0.283, 0.002), (0.267, 0.003)),
    "tanh": ((0.390, 0.000), (0.335, 0.012), (0.321, 0.008), (0.320, 0.002), (0.303, 0.002)),
    "he2": ((0.980, 0.000), (0.896, 0.021), (0.887, 0.023), (0.967, 0.010), (0.947, 0.021)),
}
_STAGES = 20  # The notebook prints before each, so its last figure is that after 19.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arms(Study):
    links: tuple[str, ...] = tuple(PUBLISHED)
    radii: tuple[float, ...] = (1.0,)
    repeats: int = 3
    attack: str = "sign"
    d: int = 100
    steps: int = 5000
    test_examples: int = 10_000

    @property
    def description(self) -> str:
        return (
            f"Adversarial risk after {_STAGES - 1} twentieths of the steps, trained and tested under the {self.attack} "
            f"attack, with the authors' settings at d = {self.d}. The floor and the constant are on the same "
            f"{self.test_examples:,} test points."
        )

    def cases(self) -> Iterable[tuple[Any, ...]]:
        return itertools.product(self.links, self.radii, ARMS)

    def measure(self, workspace: Workspace, *job: Any) -> Record:
        (link, eps, arm, seed), began = job, time.monotonic()
        teacher_key, test_key = jax.random.split(jax.random.key(0))
        teacher = multiindex.teacher(teacher_key, link, d=self.d)
        test = held_out(test_key, teacher, self.test_examples, eps)
        start_key, standard_key, key = jax.random.split(jax.random.key(1 + seed), 3)

        network = multiindex.two_layer(start_key, d=self.d)
        steps, batch_size = self.steps, 300
        if arm.startswith("known"):
            network = dataclasses.replace(network, W=jnp.broadcast_to(teacher.directions, network.W.shape))
        elif arm.startswith("unknown"):
            network = dataclasses.replace(network, W=_standard(standard_key, network, teacher, steps).W)
            steps, batch_size = (steps * 7 // 5, 500) if link == "he2" else (steps, batch_size)

        steps, train = steps // _STAGES, "biases" if arm.endswith("frozen") else "all"
        options = {"steps": steps, "batch_size": batch_size, "train": train, "attack": self.attack}
        stages = [network]
        for stage_key in jax.random.split(key, _STAGES):
            stages.append(_adversarial(stage_key, stages[-1], teacher, eps, **options))
        shown = [0, 1, 2, 4, 7, 10, 14, _STAGES - 1]
        curve = [test.risk(stages[stage], self.attack) for stage in shown]
        return {
            "steps": [stage * steps for stage in shown],
            "curve": curve,
            "risk": curve[-1],
            "strong_risk": curve[-1] if self.attack == "strong" else test.risk(stages[_STAGES - 1]),
            "floor": test.floor,
            "constant": test.constant,
            "seconds": round(time.monotonic() - began, 1),
        }

    def table(self, records: Records) -> Table:
        rows = []
        for (link, eps, arm), group in records.items():
            row = [link, f"{eps:g}", arm, str(len(group)), mean_and_spread(column(group, "risk"))]
            if self.attack == "sign":
                mean, deviation = PUBLISHED[link][ARMS.index(arm)]
                row += [f"{mean:.3f} ± {deviation:.3f}", mean_and_spread(column(group, "strong_risk"))]
            seconds = sum(record["seconds"] for record in group)
            rows.append([*row, f"{group[0]['floor']:.3f}", f"{group[0]['constant']:.3f}", f"{seconds:.0f}"])
        beside = ["Published", "Under the strong attack"] if self.attack == "sign" else []
        risk = diagnostic("Risk") if self.attack == "sign" else "Risk"
        return ["Link", "Radius", "Arm", "Repeats", risk, *beside, "Floor", "Constant", "Seconds"], rows

    def plot(self, records: Records) -> Figure:
        problems = {key[:2]: group[0] for key, group in records.items()}
        figure, row = plots.panels(len(problems))
        for axes, ((link, eps), first) in zip(row, problems.items(), strict=True):
            least = first["floor"]
            for index, arm in enumerate(ARMS):
                if group := records.get((link, eps, arm)):
                    curves = column(group, "curve")
                    plots.band(axes, group[0]["steps"], curves, color=f"C{index}", label=arm, marker=".")
                    least = min(least, np.min(curves))
            plot_bounds(axes, first["floor"], first["constant"])
            axes.set(title=f"{link}, radius {eps:g}", xlabel="Adversarial step", ylim=(0.95 * least, None))
        row[0].set_ylabel(f"Risk under the {self.attack} attack")
        return figure


@functools.partial(jax.jit, static_argnums=3)
def _standard(key: jax.Array, start: multiindex.TwoLayer, teacher: multiindex.Teacher, steps: int) -> Any:
    options: dict[str, Any] = {"optimizer": optax.sgd(1e-2), "steps": steps, "batch_size": 300, "train": "all"}
    return multiindex.fit(key, start, teacher.sample, eps=0.0, **options).network


@functools.partial(jax.jit, static_argnames=("steps", "batch_size", "train", "attack"))
def _adversarial(
    key: jax.Array, start: multiindex.TwoLayer, teacher: multiindex.Teacher, eps: float, **options: Any
) -> Any:
    return multiindex.fit(key, start, teacher.sample, eps=eps, optimizer=optax.sgd(1e-3), **options).network

"""The adversarial examples that phase 2 and full adversarial training need, as the dimension grows."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from matplotlib.figure import Figure

from experiments.harness import plots
from experiments.harness.records import Record, Workspace
from experiments.harness.tables import Table, median_and_range
from experiments.multiindex.study import Records, Study, held_out, plot_bounds
from robustlr import multiindex

METHODS = "phase-2", "full"
_RATE = 0.01  # AdamW's peak.
_FULL_FROM = 4  # Examples for each dimension. Fewer are far from the target.
_STOP_FROM = 512  # A fit on fewer examples can reach the target by luck.
_VALIDATION_EXAMPLES = 1024


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dimension(Study):
    dimensions: tuple[int, ...] = 20, 100, 500
    sizes: tuple[int, ...] = tuple(2**power for power in range(1, 16))
    decays: tuple[float, ...] = 0.0, 1.5, 5.0
    eps: float = 0.5
    target: float = 0.8
    standard_examples: int = 40  # For each dimension.
    repeats: int = 3
    steps: int = 400
    test_examples: int = 4096

    @property
    def description(self) -> str:
        return (
            f"The adversarial examples from which {self.target:.0%} of the gap between a constant and the floor stays "
            f"closed, for ReLU at radius {self.eps:g} under the strong attack: the median and range, interpolated "
            "between sizes that double. "
            f"Phase 2 has features from {self.standard_examples} d other examples of standard training. "
            f"Both methods take {self.steps} steps, with the best of {len(self.decays)} weight decays on validation "
            "points at each size."
        )

    def cases(self) -> Iterable[tuple[Any, ...]]:
        return itertools.product(METHODS, self.dimensions)

    def measure(self, workspace: Workspace, *job: Any) -> Record:
        method, d, seed = job
        keys = iter(jax.random.split(jax.random.key(seed), 8))
        teacher = multiindex.teacher(next(keys), "relu", d=d)
        validation = held_out(next(keys), teacher, min(_VALIDATION_EXAMPLES, self.test_examples), self.eps)
        test = held_out(next(keys), teacher, self.test_examples, self.eps)
        pool, key = teacher.sample(next(keys), max(self.sizes)), next(keys)
        rows = None
        if method == "phase-2":
            rows = _features(next(keys), *teacher.sample(next(keys), self.standard_examples * d))

        closed: dict[int, float] = {}
        for size in self.sizes if rows is not None else [size for size in self.sizes if size >= _FULL_FROM * d]:
            if rows is None:
                fit = functools.partial(_full, key, *pool, size)
            else:
                fit = functools.partial(_second_phase, key, pool[0][:size], pool[1][:size], rows)
            best = min((fit(decay, self.eps, self.steps) for decay in self.decays), key=validation.risk)
            closed[size] = test.closed(test.risk(best))
            if closed[size] >= self.target and size >= _STOP_FROM:
                break
        return {"sizes": list(closed), "closed": list(closed.values())}

    def table(self, records: Records) -> Table:
        rows = []
        for (method, d), group in records.items():
            reached = [size for record in group if (size := self.needed(record))]
            needed = median_and_range(reached, 0) if reached else f"over {max(self.sizes)}"
            standard = f"{self.standard_examples * d:,}" if method == "phase-2" else "0"
            rows.append([method, str(d), f"{len(reached)} of {len(group)}", needed, standard])
        return ["Method", "d", "Repeats that reach it", "Adversarial examples", "Standard examples"], rows

    def needed(self, record: Record) -> float | None:
        """Where the share of the gap last crosses the target, on a logarithmic scale of sizes."""
        sizes, closed = record["sizes"], record["closed"]
        if closed[-1] < self.target:
            return None
        if not (short := [index for index, share in enumerate(closed) if share < self.target]):
            return sizes[0]
        (below, above), (low, high) = (values[short[-1] : short[-1] + 2] for values in (sizes, closed))
        return below * math.pow(above / below, (self.target - low) / (high - low))

    def plot(self, records: Records) -> Figure:
        figure, (axes,) = plots.panels()
        for (method, d), group in records.items():
            style = f"C{self.dimensions.index(d)}" + ("o-" if method == "phase-2" else "s-.")
            for record in group:
                axes.plot(record["sizes"], [100 * c for c in record["closed"]], style, ms=3, label=f"{method}, d = {d}")
        plot_bounds(axes, 100, 0)
        axes.axhline(100 * self.target, color="grey", lw=1, label="target")
        axes.set(xscale="log", xlabel="Adversarial examples", ylabel="Gap closed, %", ylim=(-25, 105))
        return figure


def _optimizer(decay: float, steps: int) -> optax.GradientTransformation:
    return optax.adamw(optax.cosine_decay_schedule(_RATE, steps), weight_decay=decay)


@functools.partial(jax.jit, static_argnums=6)
def _second_phase(
    key: jax.Array, x: jax.Array, y: jax.Array, rows: jax.Array, decay: float, eps: float, steps: int
) -> Any:
    optimizer = _optimizer(decay, steps)
    return multiindex.two_phase(key, x, y, eps=eps, features=rows, optimizer=optimizer, steps=steps).network


@functools.partial(jax.jit, static_argnums=6)
def _full(key: jax.Array, x: jax.Array, y: jax.Array, size: int, decay: float, eps: float, steps: int) -> Any:
    """On the first `size` examples, which is traced so that one program serves all sizes."""

    def draw(key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        chosen = jax.random.randint(key, (count,), 0, size)
        return x[chosen], y[chosen]

    start_key, key = jax.random.split(key)
    start = multiindex.two_layer(start_key, d=x.shape[1])
    start = dataclasses.replace(start, offset=y.mean(where=jnp.arange(len(y)) < size))  # As in phase 2.
    options: dict[str, Any] = {"steps": steps, "batch_size": 128, "train": "all"}
    return multiindex.fit(key, start, draw, eps=eps, optimizer=_optimizer(decay, steps), **options).network


_features = jax.jit(multiindex.sgd_features)

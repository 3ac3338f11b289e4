"""What a study is, and how the synthetic ones score a network."""

import abc
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.harness.records import Record, Workspace
from experiments.harness.studies import Row
from experiments.harness.tables import Table
from robustlr import multiindex

Records = dict[tuple[Any, ...], list[Record]]  # By case, with a record for each seed.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Study(abc.ABC):
    """One table and its plot. The fields are its settings. A case is a tuple of names and numbers."""

    dataset: str = ""

    @property
    @abc.abstractmethod
    def description(self) -> str: ...

    @abc.abstractmethod
    def cases(self) -> Iterable[tuple[Any, ...]]: ...

    @abc.abstractmethod
    def measure(self, workspace: Workspace, *job: Any) -> Record:
        """A job is a case and its seed."""

    @abc.abstractmethod
    def table(self, records: Records) -> Table: ...

    @abc.abstractmethod
    def plot(self, records: Records) -> Figure: ...

    @property
    def rows(self) -> list[Row]:
        return [Row("", [{"case": case}], seeds=getattr(self, "repeats", 1)) for case in self.cases()]


class TestSet(NamedTuple):
    """Points of a single-index teacher, with the risks on them of the best predictor and of the best constant."""

    x: jax.Array
    y: jax.Array
    eps: float
    floor: float
    constant: float

    def risk(self, network: multiindex.TwoLayer, attack: str = "strong", count: int | None = None) -> float:
        return float(_risk(jax.random.key(0), network, self.x[:count], self.y[:count], eps=self.eps, attack=attack))

    def closed(self, risk: float) -> float:
        """The share of the gap between the constant and the floor that `risk` closes."""
        return (self.constant - risk) / (self.constant - self.floor)


def held_out(key: jax.Array, teacher: multiindex.Teacher, count: int, eps: float) -> TestSet:
    x, y = teacher.sample(key, count)
    floor = _best_predictor(teacher.link, eps=eps).risk_on(x @ teacher.directions[0])
    return TestSet(x, y, eps, float(floor), float(y.var()))


def plot_bounds(axes: Axes, floor: float, constant: float) -> None:
    axes.axhline(floor, color="black", ls="--", lw=1, label="least possible risk")
    axes.axhline(constant, color="black", ls=":", lw=1, label="best constant")


_risk = jax.jit(multiindex.adversarial_risk, static_argnames="attack")
_best_predictor = functools.cache(multiindex.best_predictor)

"""What a study is, and how the synthetic ones score a network."""

import abc
import dataclasses
import functools
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax
from matplotlib.figure import Figure

from experiments.records import Record, whole_fingerprint
from experiments.tables import Table
from robustlr import multiindex

Records = dict[tuple[Any, ...], Record]


@dataclasses.dataclass(frozen=True)
class Workspace:
    """The results' folder, and where the study's data is if it has any."""

    out: Path
    source: str | None

    @property
    def fingerprint(self) -> str | None:
        return self.source and whole_fingerprint(self.source)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Study(abc.ABC):
    """One table and its plot. The fields are its settings. A job is a tuple of names and numbers, the last its seed."""

    dataset: str = ""

    @property
    @abc.abstractmethod
    def description(self) -> str: ...

    @abc.abstractmethod
    def jobs(self) -> Iterable[tuple[Any, ...]]: ...

    @abc.abstractmethod
    def measure(self, workspace: Workspace, *job: Any) -> Record: ...

    @abc.abstractmethod
    def table(self, records: Records) -> Table: ...

    @abc.abstractmethod
    def plot(self, records: Records) -> Figure: ...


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


def over_seeds(records: Records) -> dict[tuple[Any, ...], list[Record]]:
    groups: dict[tuple[Any, ...], list[Record]] = {}
    for job, record in records.items():
        groups.setdefault(job[:-1], []).append(record)
    return groups


def mean_and_spread(records: list[Record], name: str) -> str:
    values = [record[name] for record in records]
    return f"{statistics.mean(values):.3f}" + (f" ± {statistics.stdev(values):.3f}" if len(values) > 1 else "")


_risk = jax.jit(multiindex.adversarial_risk, static_argnames="attack")
_best_predictor = functools.cache(multiindex.best_predictor)

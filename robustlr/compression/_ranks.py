"""Chooses all ranks by one price: a direction is kept if it saves more loss than its cost is worth at that price."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from robustlr.weights import Costs, Ranks, Usage

MEASURES = "parameters", "multiply_adds"
_BISECTIONS = 60
_PRICE_RANGE = 120.0  # Prices are sought between e to the minus this and e to this.


class _Menu(NamedTuple):
    """The ranks `[choices, 2]` at which a kernel is cheaper than dense, and the cost of each."""

    ranks: np.ndarray
    costs: np.ndarray
    dense_cost: float


@dataclasses.dataclass(frozen=True)
class Budget:
    """The sizes that a model can have. A matrix counts as it ships, with its core folded into a basis.

    Attributes:
        usages: The kernels that may be factorised.
        dense: The whole model's size.
        measure: One of `MEASURES`.
        speed: In the choice of ranks, a kernel's share of all multiply-adds times this counts as its share of all
            parameters, if it is the larger. Otherwise the small kernels that do most of the work would stay whole.
    """

    usages: Mapping[str, Usage]
    dense: int
    measure: str = "parameters"
    speed: float = 0.0

    @property
    def least(self) -> int:
        return self.size(self.least_ranks())

    def least_ranks(self) -> dict[str, Ranks]:
        return dict.fromkeys(self._menus, (1, 1))

    def size(self, ranks: Mapping[str, Ranks]) -> int:
        """The whole model's, with these kernels at these ranks."""
        return self.dense - sum(self._saved(self.usages[path], own) for path, own in ranks.items())

    def check_reaches(self, compression: float, name: str = "compression") -> None:
        if (1 - compression) * self.dense < self.least:
            most = math.floor(10_000 * (1 - self.least / self.dense)) / 10_000
            raise ValueError(
                f"{name} must be at most {most} for this model, which keeps {self.least:,} of its {self.dense:,} "
                f"{self.measure.replace('_', '-')} even at rank 1; got {compression}. robustlr.layers tells what "
                "stays dense."
            )

    def ranks(self, worths: Mapping[str, np.ndarray], size: float) -> dict[str, Ranks]:
        """Those that lose least at `size`, which must be `least` or more. Kernels that stay dense are left out."""
        menus = self._menus
        losses = {path: _losses(worths[path], menu.ranks) for path, menu in menus.items()}
        if self.measure == "multiply_adds":  # A stack runs at its largest rank, so a lower one would save nothing.
            stacks = collections.defaultdict(list)
            for path, loss in losses.items():
                stacks[self.usages[path].whole].append(loss)
            means = {whole: np.mean(each, 0) for whole, each in stacks.items()}
            losses = {path: means[self.usages[path].whole] for path in losses}

        def at(price: float, paths: Sequence[str] | None = None) -> dict[str, Ranks]:
            totals = {path: losses[path] + price * menus[path].costs for path in paths or menus}
            gains: dict[str, float] = collections.defaultdict(float)  # A stack is factorised whole or not at all.
            for path, total in totals.items():
                gains[self.usages[path].whole] += price * menus[path].dense_cost - total.min()
            return {
                path: tuple(menus[path].ranks[total.argmin()].tolist())
                for path, total in totals.items()
                if paths or gains[self.usages[path].whole] > 0
            }

        def fitting(choose: Callable[[float], dict[str, Ranks]]) -> dict[str, Ranks]:
            low, high = -_PRICE_RANGE, _PRICE_RANGE
            for _ in range(_BISECTIONS):
                middle = (low + high) / 2
                low, high = (low, middle) if self.size(choose(math.exp(middle))) <= size else (middle, high)
            return choose(math.exp(high))

        # Factorising one more kernel may free much at once. So the price is sought again with that choice settled.
        paths = list(fitting(at))
        return fitting(lambda price: at(price, paths)) if paths else {}

    @functools.cached_property
    def _menus(self) -> dict[str, _Menu]:
        menus = {path: self._menu(usage) for path, usage in self.usages.items()}
        return {path: menu for path, menu in menus.items() if len(menu.costs)}

    def _menu(self, usage: Usage) -> _Menu:
        layout = usage.layout
        sides = [np.arange(1, n + 1) for n in (layout.n_in, layout.n_out)]
        ranks = np.stack(np.meshgrid(*sides) if layout.window else [min(sides, key=len)] * 2, -1).reshape(-1, 2)
        shipped, dense = _costs(usage, *ranks.T), _dense_costs(usage)
        cost, dense_cost = getattr(shipped, self.measure), getattr(dense, self.measure)
        cheaper = (cost < dense_cost) & (shipped.parameters < dense.parameters)
        work = self.speed * self.dense / max(sum(each.multiply_adds for each in self.usages.values()), 1)
        costs = np.maximum(cost, work * shipped.multiply_adds)
        return _Menu(ranks[cheaper], costs[cheaper], max(dense_cost, work * dense.multiply_adds))

    def _saved(self, usage: Usage, ranks: Ranks) -> int:
        return int(getattr(_dense_costs(usage), self.measure) - getattr(_costs(usage, *ranks), self.measure))


def _costs(usage: Usage, rank_in: np.ndarray | int, rank_out: np.ndarray | int) -> Costs:
    return usage.costs(rank_in, rank_out, folds=(not usage.layout.window, False))


def _dense_costs(usage: Usage) -> Costs:
    return Costs(usage.multiply_adds, math.prod(usage.shape))


def _losses(worth: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    kept = worth.cumsum(0).cumsum(1) if worth.ndim == 2 else worth.cumsum()
    return kept.flat[-1] - kept[tuple(ranks.T[: worth.ndim] - 1)]

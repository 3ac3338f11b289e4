"""What data tell of a model's kernels. From that, factors of any size follow."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from robustlr._checks import is_concrete
from robustlr._compile import jit
from robustlr._sharding import sharding_of
from robustlr._tree import PyTree, named_leaves, replace_leaves
from robustlr.compression._batches import Batch, alike
from robustlr.compression._directions import Directions, cut, directions, masked
from robustlr.compression._moments import Moments, collect, in_groups
from robustlr.compression._refit import refit
from robustlr.compression._signals import Signal
from robustlr.weights import Factors, Ranks, Usage, densify, placed_as, unstack, warn_of_nonfinite

_NEARLY_ALL = 0.95
_MOST_ACTIVATIONS = 2**26  # Of one layer, over the batches that the cores are fitted to.


@dataclasses.dataclass(frozen=True)
class Analysis:
    """The directions of some kernels.

    Attributes:
        params: The dense ones, with their stacks sliced.
        reached: Whether any gradient came to each kernel.
        reads_all_rows: Whether the outputs depend on nearly every row at every kernel.
    """

    signal: Signal
    params: PyTree
    batches: Sequence[Batch]
    usages: Mapping[str, Usage]
    directions: dict[str, Directions]
    reached: dict[str, jax.Array]
    reads_all_rows: jax.Array

    def worths(self) -> dict[str, np.ndarray]:
        """`Directions.worth` of each kernel. One that no gradient reached is taken to matter as the median one does."""
        worths = {path: np.asarray(found.worth, np.float64) for path, found in self.directions.items()}
        usual = np.median([worth.sum() for path, worth in worths.items() if self.reached[path]] or [1.0])
        return {path: w if self.reached[path] else w * usual / (w.sum() or 1) for path, w in worths.items()}

    def factors(self, ranks: Mapping[str, Ranks], *, refitted: bool = True) -> dict[str, Factors]:
        """The kernels of `ranks`, at those ranks."""
        usages = self.usages
        fits = {path: self._may_fit(usages[path]) for path in ranks if refitted}
        fits = {path: fit for path, fit in fits.items() if not is_concrete(fit) or fit}

        @jit
        def run(model: Batch, found: dict[str, Directions], batches: list[Batch], fits: dict[str, Any]) -> Any:
            leaves = named_leaves(model.inputs)
            cuts = {path: cut(leaves[path], usages[path].layout, found[path], ranks[path]) for path in ranks}
            if fits:
                fitted = refit(self.signal.apply_fn, model.inputs, batches, cuts, usages, fits)
                cuts |= {p: c._replace(core=jnp.where(fits[p], c.core, cuts[p].core)) for p, c in fitted.items()}
            return {path: each.factors(usages[path].layout, usages[path].dtype) for path, each in cuts.items()}

        weights, leaves = run(Batch.of(self.params), self.directions, self._to_fit(), fits), named_leaves(self.params)
        return {path: placed_as(weight, sharding_of(leaves[path])) for path, weight in weights.items()}

    def preview(self, ranks: Mapping[str, Ranks]) -> PyTree:
        """Dense parameters with these kernels cut to their ranks, and nothing fitted. All ranks share its programs."""
        leaves = named_leaves(self.params)
        kernels = {p: masked(leaves[p], self.usages[p].layout, self.directions[p], ranks[p]) for p in ranks}
        return densify(replace_leaves(self.params, kernels))

    def _may_fit(self, usage: Usage) -> jax.Array | bool:
        """The fit counts all rows alike. That harms the matrices of a model that pads, routes or reads one token."""
        if usage.calls > 1 or usage.is_table:
            return False
        return True if usage.sites[0].geometry else self.reads_all_rows

    def _to_fit(self) -> list[Batch]:
        sizes = [
            max(before * usage.layout.n_in, after * usage.layout.n_out)
            for usage in self.usages.values()
            for before, after in usage.positions[:1]
            if not usage.is_table
        ]
        return alike(self.batches)[: max(_MOST_ACTIVATIONS // max(sizes, default=1), 1)]


def analyse(
    key: jax.Array,
    signal: Signal,
    params: PyTree,
    batches: Sequence[Batch],
    usages: Mapping[str, Usage],
    advance: Callable[[int], object] = lambda count: None,
    weigh: Callable[[Moments], Moments] = lambda moments: moments,
) -> Analysis:
    """Collects the moments of the kernels in `usages`, which are surveyed on one batch, and finds their directions.

    `advance` counts a unit for each kernel and batch, and one more for each kernel. `weigh` may change the moments, as
    for a control that weighs the inputs alone.
    """
    params = unstack(params, usages.values())
    leaves, found, reached, nonfinite = named_leaves(params), {}, {}, {}
    shares = []
    for group in in_groups(usages):
        sums = collect(key, signal, params, batches, group, advance)
        for path, usage in group.items():
            moments = sums.pop(path)
            found[path] = directions(leaves[path], usage.layout, weigh(moments))
            reached[path], nonfinite[path] = moments.outputs.any(), moments.nonfinite.astype(int)
            shares.append(moments.rows[0] / moments.rows[1])
            advance(1)
    warn_of_nonfinite(nonfinite)
    return Analysis(signal, params, batches, usages, found, reached, jnp.stack(shares).min() > _NEARLY_ALL)

"""What data tell of a model's kernels. From that, factors of any size follow."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np

from robustlr._tree import PyTree, named_leaves
from robustlr.compression._batches import Batch, alike
from robustlr.compression._directions import Directions, cut, directions
from robustlr.compression._moments import Moments, collect, in_groups
from robustlr.compression._refit import refit
from robustlr.compression._signals import Signal
from robustlr.weights import Factors, Ranks, Usage, unstack, warn_of_nonfinite

_MOST_ACTIVATIONS = 2**26  # Of one layer, over the batches that the cores are fitted to.


@dataclasses.dataclass(frozen=True)
class Analysis:
    """The directions of some kernels.

    Attributes:
        params: The dense ones, with their stacks sliced.
        reached: Whether any gradient came to each kernel.
    """

    key: jax.Array
    signal: Signal
    params: PyTree
    batches: Sequence[Batch]
    usages: Mapping[str, Usage]
    directions: dict[str, Directions]
    reached: dict[str, jax.Array]

    def worths(self) -> dict[str, np.ndarray]:
        """`Directions.worth` of each kernel. One that no gradient reached is taken to matter as the median one does."""
        worths = {path: np.asarray(found.worth, np.float64) for path, found in self.directions.items()}
        usual = np.median([worth.sum() for path, worth in worths.items() if self.reached[path]] or [1.0])
        return {path: w if self.reached[path] else w * usual / (w.sum() or 1) for path, w in worths.items()}

    def factors(self, ranks: Mapping[str, Ranks], *, refitted: bool = True) -> dict[str, Factors]:
        """The kernels of `ranks`, at those ranks."""

        @jax.jit
        def run(key: jax.Array, model: Batch, found: dict[str, Directions], batches: list[Batch]) -> dict[str, Factors]:
            leaves = named_leaves(model.inputs)
            cuts = {path: cut(leaves[path], self.usages[path].layout, found[path], ranks[path]) for path in ranks}
            if batches:
                cuts = refit(key, self.signal, model.inputs, batches, cuts, self.usages)
            return {path: c.factors(self.usages[path].layout, self.usages[path].dtype) for path, c in cuts.items()}

        return run(self.key, Batch.of(self.params), self.directions, self._to_fit() if refitted else [])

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
    params = unstack(params, usages)
    leaves, found, reached, nonfinite = named_leaves(params), {}, {}, {}
    for group in in_groups(usages):
        sums = collect(key, signal, params, batches, group, advance)
        for path, usage in group.items():
            moments = sums.pop(path)
            found[path] = directions(leaves[path], usage.layout, weigh(moments))
            reached[path], nonfinite[path] = moments.outputs.any(), moments.nonfinite.astype(int)
            advance(1)
    warn_of_nonfinite(nonfinite)
    return Analysis(key, signal, params, batches, usages, found, reached)

"""Other starts for the same recovery. Each takes one share from every kernel, as their sources do."""

import bisect
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

import robustlr
from robustlr._tree import PyTree, replace_leaves
from robustlr.runtime import Progress
from robustlr.training import compressing
from robustlr.weights import Ranks, Usage, count_parameters

Start = tuple[PyTree, list[dict[str, Any]]]

_STEPS = 10_000


def plain_svd(plan: compressing.Plan, likeness: compressing.Likeness, progress: Progress) -> Start:
    network = plan.network
    model = network.infer, network.params, network.state, plan.calibration[0]

    def at(ranks: dict[str, Ranks]) -> PyTree:
        def rank(layer: robustlr.Layer) -> Ranks:
            return ranks[layer.path]

        return robustlr.factorize(*model, rank=rank, capacity=rank, where=lambda layer: layer.path in ranks)

    return _best(plan, likeness, at)


def input_whitening(plan: compressing.Plan, likeness: compressing.Likeness, progress: Progress) -> Start:
    """SVD-LLM's truncation, on our statistics of the inputs and with our damping. Nothing is fitted afterwards."""
    analysis = compressing.analysed(plan, progress, weigh=lambda m: m._replace(outputs=jnp.zeros_like(m.outputs)))
    dense = plan.network.params
    return _best(plan, likeness, lambda ranks: replace_leaves(dense, analysis.factors(ranks, refitted=False)))


def _best(plan: compressing.Plan, likeness: compressing.Likeness, at: Callable[[dict[str, Ranks]], PyTree]) -> Start:
    """With the embedding tables cut, or left dense if the size allows it and the validation split prefers it.

    A kernel with a narrow side, such as a classifier's or the one that reads the pixels, stays dense.
    """
    wide = {path: u for path, u in plan.budget.usages.items() if min(u.layout.n_in, u.layout.n_out) >= 32}
    products = {path: usage for path, usage in wide.items() if not usage.is_table}
    choices = [_even_ranks(plan, usages) for usages in ([wide, products] if len(products) < len(wide) else [wide])]
    sizes = [plan.budget.size(ranks) for ranks in choices]
    starts = [(at(ranks), size) for ranks, size in zip(choices, sizes, strict=True) if size <= plan.size]
    tried = [{"parameters": size} | likeness.of_params(params) for params, size in starts]
    return starts[np.argmin([figures["divergence"] for figures in tried])][0], tried


def _even_ranks(plan: compressing.Plan, usages: dict[str, Usage]) -> dict[str, Ranks]:
    def at(step: int) -> dict[str, Ranks]:
        return {path: _ranks_at(usage, step / _STEPS) for path, usage in usages.items()}

    return at(bisect.bisect(range(_STEPS), plan.size, key=lambda step: plan.budget.size(at(step))) - 1)


def _ranks_at(usage: Usage, share: float) -> Ranks:
    layout = usage.layout
    size = share * math.prod(usage.shape)
    if not layout.window:
        return (max(int(size / (layout.n_in + layout.n_out)), 1),) * 2

    def scaled(rank: int) -> Ranks:
        return max(rank * layout.n_in // layout.n_out, 1), max(rank, 1)

    return scaled(bisect.bisect(range(layout.n_out), size, key=lambda r: count_parameters(layout, *scaled(r))) - 1)


CONTROLS = {"svd": plain_svd, "whitening": input_whitening}

"""The small model before any recovery, and the curve of quality against size."""

from collections.abc import Callable
from typing import Any

from robustlr._tree import PyTree, replace_leaves
from robustlr.compression import Analysis, Batch, Signal, analyse
from robustlr.runtime import Progress, release_freed_memory
from robustlr.training._compress._attacks import attacked_calibration
from robustlr.training._compress._divergence import has_logits
from robustlr.training._compress._likeness import Likeness
from robustlr.training._compress._plan import Plan
from robustlr.training._compress._shipped import shipped
from robustlr.weights import unstack

_CURVE = 0.5, 1, 2, 4  # Its sizes, as multiples of the one that was asked for.
_MOST_TRIES = 6
_FULL = 0.96  # The share of --megabytes at which the search ends.


def analysed(plan: Plan, progress: Progress, **options: Any) -> Analysis:
    network, usages = plan.network, plan.budget.usages
    signal = Signal(plan.source.outputs, "logits" if has_logits(plan.task) else "values")
    inputs = attacked_calibration(plan) if plan.config.radius else plan.calibration
    batches = [Batch.of((network.state, x)) for x in inputs]
    with progress.share_bar(len(usages) * (len(batches) + 1)) as bar:
        return analyse(plan.key("calibration"), signal, network.params, batches, usages, bar.update, **options)


def first_model(plan: Plan, likeness: Likeness, progress: Progress) -> tuple[PyTree, list[dict[str, Any]]]:
    """The parameters, and the validation figures of a few sizes at which the kernels are only cut."""
    budget = plan.budget
    if plan.size >= budget.dense and fits(plan, plan.network.params):
        progress.say("The dense model fits already, so nothing is removed.")
        return plan.network.params, []
    progress.say(f"Weighing {len(budget.usages)} kernels on {sum(map(len, plan.calibration)):,} examples.")
    analysis = analysed(plan, progress)
    worths = analysis.worths()
    release_freed_memory()

    def at(size: float) -> PyTree:
        factors = analysis.factors(budget.ranks(worths, size))
        return replace_leaves(unstack(plan.network.params, map(budget.usages.__getitem__, factors)), factors)

    size = min(plan.size, budget.dense - 1)
    params, size = _filling(plan, at, size) if plan.config.megabytes else (at(size), size)
    progress.say("Measuring other sizes, for the report's curve.")
    sizes = (size * multiple for multiple in _CURVE if budget.least <= size * multiple < budget.dense)
    others = (budget.ranks(worths, other) for other in sizes)
    curve = [{"parameters": budget.size(each)} | likeness.of_params(analysis.preview(each)) for each in others]
    return params, curve


def fits(plan: Plan, params: PyTree) -> bool:
    """Whether the model's file is within --megabytes, if they are given."""
    return plan.config.megabytes is None or len(shipped(plan, params).content) <= 1e6 * plan.config.megabytes


def _filling(plan: Plan, at: Callable[[float], PyTree], size: float) -> tuple[PyTree, float]:
    """A model whose file is a little within --megabytes, and its size. The search begins at `size`."""
    limit, budget = 1e6 * (plan.config.megabytes or 0), plan.budget
    low, high, best = float(budget.least), budget.dense - 1.0, None
    for _ in range(_MOST_TRIES):
        share = len(shipped(plan, params := at(size)).content) / limit
        low, high, best = (size, high, (params, size)) if share <= 1 else (low, size, best)
        if _FULL <= share <= 1 or low == high:
            break
        guess = size * (1 + _FULL) / 2 / share
        size = guess if low < guess < high else (low + high) / 2
    return best or (at(budget.least), budget.least)

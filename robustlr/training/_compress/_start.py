"""The small model before any recovery, and the curve of quality against size."""

import math
from typing import Any

from robustlr._tree import PyTree, replace_leaves
from robustlr.compression import Analysis, Batch, Signal, analyse
from robustlr.runtime import Progress
from robustlr.training._compress._likeness import Likeness, has_logits
from robustlr.training._compress._plan import Plan
from robustlr.training._compress._shipped import shipped
from robustlr.weights import Ranks, unstack

_OTHER_SIZES = 0.5, 2, 4  # On the curve, as multiples of the size that was asked for.
_MOST_TRIES = 5


def analysed(plan: Plan, progress: Progress, **options: Any) -> Analysis:
    network, usages = plan.network, plan.budget.usages
    signal = Signal(plan.outputs, "logits" if has_logits(plan.task) else "values")
    batches = [Batch.of((network.state, x)) for x in plan.calibration]
    with progress.share_bar(len(usages) * (len(batches) + 1)) as bar:
        return analyse(plan.key("calibration"), signal, network.params, batches, usages, bar.update, **options)


def first_model(plan: Plan, likeness: Likeness, progress: Progress) -> tuple[PyTree, list[dict[str, Any]]]:
    """The parameters, and the validation figures at their size and at a few others."""
    budget = plan.budget
    if plan.size >= budget.dense and not _excess(plan, plan.network.params):
        progress.say("The dense model fits already, so nothing is removed.")
        return plan.network.params, [{"parameters": budget.dense} | likeness.of_params(plan.network.params)]
    progress.say(f"Weighing {len(budget.usages)} kernels on {sum(map(len, plan.calibration)):,} examples.")
    analysis = analysed(plan, progress)
    worths = analysis.worths()

    def at(ranks: dict[str, Ranks]) -> PyTree:
        factors = analysis.factors(ranks)
        return replace_leaves(unstack(plan.network.params, factors), factors)

    size = min(plan.size, budget.dense - 1)
    for _ in range(_MOST_TRIES):
        params = at(ranks := budget.ranks(worths, size))
        if not (excess := _excess(plan, params)):
            break
        size = max(math.floor(budget.size(ranks) * (1 - 1.5 * excess - 0.002)), budget.least)
    else:
        least = math.ceil(1e3 * (plan.config.megabytes or 0) / (1 - excess)) / 1e3
        raise ValueError(f"This model's file does not get below {least:g} MB. Raise --megabytes, with a new --out.")
    progress.say("Measuring other sizes, for the report's curve.")
    curve = [{"parameters": budget.size(ranks)} | likeness.of_params(params)]
    for other in (size * multiple for multiple in _OTHER_SIZES if budget.least <= size * multiple < budget.dense):
        ranks = budget.ranks(worths, other)
        curve.append({"parameters": budget.size(ranks)} | likeness.of_params(at(ranks)))
    return params, curve


def _excess(plan: Plan, params: PyTree) -> float:
    """The share of the model's file that is over --megabytes. A model that cannot have that file is refused here."""
    if plan.config.megabytes is None:
        return 0.0
    return max(1 - 1e6 * plan.config.megabytes / len(shipped(plan, params).content), 0.0)

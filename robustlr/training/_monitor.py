"""Watches adversarial training: a checkup after each epoch, and the choice of the epoch to keep."""

import math
from pathlib import Path
from typing import Any

import jax
import numpy as np

from robustlr import objectives
from robustlr._compile import jit
from robustlr._tree import PyTree
from robustlr.data import as_inputs
from robustlr.reports import robust_figure
from robustlr.store import restore_model
from robustlr.training._plan import Plan
from robustlr.training._step import TrainState
from robustlr.weights import factored

History = list[dict[str, Any]]

_FIGURES = "clean", "fgsm", "pgd", "linearity_error", "alignment"


class Monitor:
    """Every epoch gets the same examples and draws, in float32. Without a validation split, they are training ones."""

    def __init__(self, plan: Plan) -> None:
        config, dataset, devices = plan.config, plan.dataset, plan.devices.count
        split = dataset.validation if len(dataset.validation) else dataset.train
        wanted = min(config.monitor_examples, len(split))
        batches = math.ceil(wanted / config.batch_size)
        self._size = max(wanted // batches // devices, 1) * devices  # Equal batches, so that their means average.
        order = np.random.default_rng(config.seed).permutation(len(split))
        self._examples = split.take(np.resize(order, batches * self._size))
        self._plan, self._check = plan, jit(self._check_batch)
        self._infer = factored(plan.network.draw or plan.network.infer)

    def examine(self, params: PyTree, model_state: PyTree, history: History, done: int) -> dict[str, Any]:
        """The `checkup` of a line of metrics.jsonl, after `done` steps."""
        plan = self._plan
        batches = enumerate(plan.devices.batches(self._examples, self._size))
        parts = [self._check(plan.key("monitor"), number, params, model_state, x, y) for number, (x, y, _) in batches]
        checkup = jax.tree.map(lambda *means: np.mean(means, 0, np.float64), *jax.device_get(parts))
        earlier = [robust_figure(row) for row in history if _has_apgd(row) and not _collapsed(row)]
        verdict = checkup.verdict(max(earlier, default=0))
        if verdict == "overfitted" and done < plan.config.eps_warmup * plan.steps:
            verdict = "warming-up"  # It has not been trained for the radius that it is measured at.
        figures = {name: float(getattr(checkup, name)) for name in _FIGURES}
        figures |= {"commonest_answer": float(checkup.answers.max())}
        finite = {name: float(f"{value:.6g}") if math.isfinite(value) else None for name, value in figures.items()}
        return finite | {"attack": "apgd", "examples": len(self._examples), "verdict": verdict}

    def recheck(self, best: Path, state: TrainState, history: History) -> None:
        """Gives a `recheck` to each epoch whose model is stored in `best` but has met only PGD-20.

        That attack flatters a model, so its figure would beat the APGD figures of better epochs.
        """
        for row in history:
            if not _has_apgd(row) and (path := best / str(row["epoch"])).exists():
                stored = restore_model(path, self._plan.compacted(state), state.model_state)
                params, model_state = self._plan.devices.place(stored)
                row["recheck"] = self.examine(params, model_state, [], row["step"])

    def _check_batch(
        self, key: jax.Array, number: int, params: PyTree, state: PyTree, x: jax.Array, y: jax.Array
    ) -> objectives.Checkup:
        config, bounds, random = self._plan.config, self._plan.dataset.bounds, self._plan.network.draw is not None
        problem = (
            jax.random.fold_in(key, number),
            lambda p, *rest: self._infer(p, state, *rest),
            params,
            as_inputs(x),
            y,
        )
        return objectives.checkup(*problem, norm=config.norm, eps=config.eps[0], bounds=bounds, stochastic=random)


def best_epoch(plan: Plan, history: History) -> dict[str, Any] | None:
    """The line with the highest APGD accuracy, the later of equals, among models as small as `--compression` asks.

    A constant model withstands every attack on one class, so it wins only if there is no other.
    """
    most = (1 - (plan.config.compression or 0)) * plan.dense_parameters if plan.config.compression else math.inf
    rows = [row for row in history if "checkup" in row and row["parameters"] <= most]
    return max(rows, key=lambda r: (_has_apgd(r), not _collapsed(r), robust_figure(r), r["epoch"]), default=None)


def kept_epoch(plan: Plan, history: History) -> dict[str, Any]:
    return (best_epoch(plan, history) if plan.config.keep == "best" else None) or history[-1]


def summarize(plan: Plan, history: History) -> dict[str, Any] | None:
    """The report's `monitor`."""
    if "checkup" not in history[-1]:
        return None
    best = best_epoch(plan, history) or history[-1]
    return {
        "verdict": history[-1]["checkup"]["verdict"],
        "overfitted_epochs": [row["epoch"] for row in history if row["checkup"]["verdict"] == "overfitted"],
        "collapsed_epochs": [row["epoch"] for row in history if _collapsed(row)],
        "best_epoch": best["epoch"],
        "attack": history[-1]["checkup"]["attack"],
        "best_pgd": robust_figure(best),
        "last_pgd": history[-1]["checkup"]["pgd"],
        "kept_epoch": kept_epoch(plan, history)["epoch"],
        "examples": best["checkup"]["examples"],
        "split": "validation" if len(plan.dataset.validation) else "training",
    }


def _has_apgd(row: dict[str, Any]) -> bool:
    return row.get("recheck", row["checkup"])["attack"] == "apgd"


def _collapsed(row: dict[str, Any]) -> bool:
    return row["checkup"]["verdict"] == "collapsed"

"""The contents of a federated run's report.json."""

from typing import Any

import jax
import numpy as np

from robustlr.federated import Message
from robustlr.runtime import environment
from robustlr.simulation._plan import Plan
from robustlr.simulation._rounds import History, Meter
from robustlr.store import Guarantee
from robustlr.weights import adapters_in


def make_report(
    plan: Plan, message: Message, history: History, guarantee: Guarantee | None, meter: Meter
) -> dict[str, Any]:
    last = history[-1] if history else {}
    measured = plan.arrays["test"] is plan.arrays["validation"] and last.get("validation_accuracy") is not None
    loss, accuracy = (last["validation_loss"], last["validation_accuracy"]) if measured else meter(message, "test")
    not_private = ["training losses", "times", "label counts"] if plan.config.records_training_rows else []
    return {
        "config": vars(plan.config),
        "clean_accuracy": accuracy,
        "test_loss": loss,
        "robust_accuracy": [],
        "compression": None,
        "privacy": guarantee
        and guarantee.report(dict(zip(plan.names, plan.sizes, strict=True)), plan.public, not_private),
        "federation": {
            "task": plan.learner.description["data"]["task"],
            "client_names": plan.names,
            "client_rows": plan.sizes,
            "label_counts": plan.label_counts,
            "rounds": len(history),
            "lost_rounds": plan.config.rounds - len(history),
            "bytes_down": sum(row["bytes_down"] for row in history),
            "bytes_up": sum(row["bytes_up"] for row in history),
            "row_space_drift": _drift(plan, message),
        },
        "examples": {part: len(jax.tree.leaves(arrays)[0]) for part, arrays in plan.arrays.items()},
        "training_seconds": round(sum(row["seconds"] for row in history), 2)
        if plan.config.records_training_rows
        else None,
        "environment": environment(min(jax.device_count(), plan.config.per_round)),
    }


def _drift(plan: Plan, message: Message) -> float | None:
    """The root mean square sine of the angles between the rows of each last A and of its first."""
    firsts, lasts = adapters_in(plan.params), adapters_in(plan.federation.model(plan.params, message))
    squares = []
    for path, first in firsts.items():
        old, new = (np.linalg.qr(np.asarray(w.A, float).T)[0] for w in (first, lasts[path]))
        squares.append(np.sum((new - old @ (old.T @ new)) ** 2) / new.shape[1])
    return float(np.sqrt(np.mean(squares))) if squares else None

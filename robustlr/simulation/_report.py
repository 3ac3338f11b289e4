"""A federated run's finished model and its reports."""

from typing import Any

import jax
import numpy as np

from robustlr.federated import Message
from robustlr.reports import federation_page
from robustlr.runtime import environment, hosts
from robustlr.simulation._plan import JointPlan
from robustlr.simulation._rounds import History, Meter
from robustlr.store import RunFolder
from robustlr.weights import adapters_in


def write_results(
    plan: JointPlan,
    folder: RunFolder,
    message: Message,
    history: History,
    meter: Meter,
    *,
    privacy: dict[str, Any] | None,
    clients: dict[str, Any],
    training_rows: int | None,
) -> None:
    """`clients` has what the report's `federation` says of them."""
    if not (product := folder.path / plan.product).exists():
        plan.learner.export(product, plan.federation.model(plan.params, message))
    hosts.on_first(lambda: plan.read_product(product))  # No report, unless the model reads back.
    last, seconds = history[-1] if history else {}, [row["seconds"] for row in history]
    measured = plan.arrays["test"] is plan.arrays["validation"] and last.get("validation_accuracy") is not None
    loss, accuracy = (last["validation_loss"], last["validation_accuracy"]) if measured else meter(message, "test")
    held_out = {part: len(jax.tree.leaves(plan.arrays[part])[0]) for part in ("validation", "test")}
    report: dict[str, Any] = {
        "config": vars(plan.config),
        "clean_accuracy": accuracy,
        "test_loss": loss,
        "robust_accuracy": [],
        "compression": None,
        "privacy": privacy,
        "federation": {
            "task": plan.learner.description["data"]["task"],
            **clients,
            "rounds": len(history),
            "lost_rounds": plan.config.rounds - sum(bool(row["clients"]) for row in history),
            "bytes_down": sum(row["bytes_down"] for row in history),
            "bytes_up": sum(row["bytes_up"] for row in history),
            "row_space_drift": _drift(plan, message),
        },
        "examples": {"train": training_rows, **held_out},
        "training_seconds": round(sum(seconds), 2) if seconds and None not in seconds else None,
        "environment": environment(min(jax.device_count(), plan.config.per_round)),
    }
    folder.write("report.html", federation_page(report, history))
    folder.write_json("report.json", report)


def _drift(plan: JointPlan, message: Message) -> float | None:
    """The root mean square sine of the angles between the rows of each last A and of its first."""
    firsts, lasts = adapters_in(plan.params), adapters_in(plan.federation.model(plan.params, message))
    squares = []
    for path, first in firsts.items():
        old, new = (np.linalg.qr(np.asarray(w.A, float).T)[0] for w in (first, lasts[path]))
        squares.append(np.sum((new - old @ (old.T @ new)) ** 2) / new.shape[1])
    return float(np.sqrt(np.mean(squares))) if squares else None

"""Measures a finished model: the contents of report.json."""

import dataclasses
from typing import Any

import jax
import numpy as np

from robustlr._tree import PyTree, named_leaves
from robustlr.runtime import environment, hosts
from robustlr.store import Guarantee
from robustlr.training._measure import Meter
from robustlr.training._monitor import kept_epoch, summarize
from robustlr.training._plan import Plan
from robustlr.weights import factors_in, is_structured, kernels, other_work, unstack


def make_report(
    plan: Plan, params: PyTree, model_state: PyTree, history: list[dict[str, Any]], guarantee: Guarantee | None
) -> dict[str, Any]:
    """The report on compact `params`. Nothing else reads the test split."""
    config, dataset, meter = plan.config, plan.dataset, Meter(plan)
    attacked = dataset.test.sample(config.seed, config.attack_examples)
    layers = plan.layers({path: weight.S.shape[-2:] for path, weight in factors_in(params).items()})
    factorised = [layer for layer in layers if layer.rank]
    parameters = sum(leaf.size for leaf in jax.tree.leaves(params))
    other = other_work(plan.network.infer, params, (model_state, dataset.test.take(slice(1)).inputs()))
    spectra = _spectra(plan, jax.tree.map(hosts.whole, params))
    validation = kept_epoch(plan, history)["validation_accuracy"]
    if config.method == "svd-prune" and validation is not None:  # The epochs measured it before the truncation.
        validation = plan.task.accuracy(meter.score(params, model_state, dataset.validation))
    return {
        "config": vars(config),
        **plan.task.figures(meter.score(params, model_state, dataset.test), dataset.test.y),
        "validation_accuracy": validation,
        "robust_accuracy": meter.robustness(params, model_state, attacked) if len(attacked) else [],
        "compression": {
            "rate": 1 - parameters / plan.dense_parameters,
            "parameters": parameters,
            "dense_parameters": plan.dense_parameters,
            "multiply_adds": other + sum(layer.multiply_adds for layer in layers),
            "dense_multiply_adds": other + sum(layer.dense_multiply_adds for layer in layers),
            "factorized_rate": (
                1 - sum(layer.parameters for layer in factorised) / sum(layer.dense_parameters for layer in factorised)
                if factorised
                else None
            ),
        },
        "privacy": guarantee and _privacy(plan, guarantee),
        "monitor": summarize(plan, history),
        "examples": {name: len(getattr(dataset, name)) for name in ("train", "validation", "test")}
        | ({"train": None} if config.unit == "person" else {}),
        "tokens": dataset.input_shape[0] if plan.text else None,
        "layers": [dataclasses.asdict(layer) | spectra[layer.path] for layer in layers],
        "skipped_steps": sum(row["skipped_steps"] for row in history),
        "training_seconds": round(sum(row["seconds"] or 0 for row in history), 2)
        if plan.config.records_training_rows
        else None,
        "environment": environment(plan.devices.count),
    }


def _privacy(plan: Plan, guarantee: Guarantee) -> dict[str, Any]:
    unit, not_private = plan.config.unit, ["training losses", "times"] if plan.config.records_training_rows else []
    counted = "the number of people to train on" if unit == "person" else "the number of training rows"
    public = ["the validation and test rows", counted, "the inputs' shape, range and classes"]
    return guarantee.report({"0": plan.training_size}, public, not_private, unit)


def _spectra(plan: Plan, params: PyTree) -> dict[str, dict[str, Any]]:
    """The singular values of each core, or dense kernel, unfolded by output channel."""
    usages = kernels(plan.usages)
    leaves, spectra = named_leaves(unstack(params, usages.values()), is_structured), {}
    for usage in usages.values():
        leaf = leaves[usage.path]
        kernel = leaf.S if is_structured(leaf) else leaf if usage.obstacle else usage.layout.to_standard(leaf)
        matrix = np.asarray(kernel, np.float64).reshape(-1, kernel.shape[-1])
        gram = matrix.T @ matrix if len(matrix) >= matrix.shape[1] else matrix @ matrix.T
        values = np.sqrt(np.maximum(np.linalg.eigvalsh(gram)[::-1], 0))
        spectra[usage.path] = {
            "condition_number": float(values[0] / values[-1]) if values[-1] > 0 else None,
            "singular_values": [float(f"{value:.4g}") for value in values],
        }
    return spectra

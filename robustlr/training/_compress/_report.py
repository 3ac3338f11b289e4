"""Measures the dense model and the small one's file side by side: the contents of report.json."""

import dataclasses
from typing import Any

from robustlr._tree import PyTree
from robustlr.deploy import Shipment
from robustlr.runtime import environment, release_freed_memory
from robustlr.training._compress._attacks import robustness
from robustlr.training._compress._likeness import Likeness
from robustlr.training._compress._plan import Plan
from robustlr.training._compress._shipped import milliseconds, shipped, usual_inputs
from robustlr.weights import factors_in, folded_costs, kernels, layers, survey


def make_report(plan: Plan, params: PyTree, small: Shipment) -> dict[str, Any]:
    """Nothing else reads the test split."""
    config, dataset, network = plan.config, plan.dataset, plan.network
    own, of_dense = Likeness(plan, dataset.test).of(small.apply)
    release_freed_memory()
    dense, latency = shipped(plan, network.params, "none", small.format), []
    for count in sorted({1, config.batch_size}):
        times = milliseconds([small, dense], usual_inputs(plan, count))
        latency.append({"batch": count, "milliseconds": times[0], "dense_milliseconds": times[1]})
    listed = _layers(plan, params)
    parameters = plan.budget.dense - sum(layer["dense_parameters"] - layer["parameters"] for layer in listed)
    return {
        "config": vars(config),
        **own,
        "dense": of_dense,
        **robustness(plan, params),
        "compression": {
            "rate": 1 - parameters / plan.budget.dense,
            "parameters": parameters,
            "dense_parameters": plan.budget.dense,
            "multiply_adds": sum(layer["multiply_adds"] for layer in listed),
            "dense_multiply_adds": sum(layer["dense_multiply_adds"] for layer in listed),
            "earlier_parameters": plan.source.folded,
            "bytes": len(small.content),
            "dense_bytes": len(dense.content),
        },
        "file": f"export/model.{small.format}",
        "latency": latency,
        "example_shape": usual_inputs(plan, 1).shape[1:],
        "privacy": plan.source.protection and plan.source.protection["terms"],
        "examples": {name: len(getattr(dataset, name)) for name in ("train", "validation", "test")},
        "layers": listed,
        "environment": environment(plan.devices.count),
    }


def _layers(plan: Plan, params: PyTree) -> list[dict[str, Any]]:
    """Their sizes and costs are those of the folded factors that ship."""
    inputs = plan.network.state, usual_inputs(plan, 1)
    usages = survey(plan.network.infer, params, inputs)
    by_path, factors, rows = kernels(usages), factors_in(params), []
    for layer in layers(plan.network.infer, params, *inputs, where=lambda layer: True):
        row = dataclasses.asdict(layer)
        if layer.path in factors:
            row["multiply_adds"], row["parameters"] = folded_costs(factors[layer.path], by_path[layer.path])
        elif layer.path in by_path:
            row["reason"] = by_path[layer.path].obstacle or "it is worth its size"
        rows.append(row)
    return rows

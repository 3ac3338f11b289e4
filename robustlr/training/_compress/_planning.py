"""Turns the options of `compress` into a plan. Every mistake in them is found here, before any long work."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from robustlr.attacks import oversized_radius
from robustlr.compression import candidates
from robustlr.data import image_side
from robustlr.deploy import estimate_size, require_onnx
from robustlr.options import CompressConfig
from robustlr.runtime import Devices
from robustlr.training._batch_checks import check_batches
from robustlr.training._compress._calibration import calibration_batches, usual_count
from robustlr.training._compress._plan import Plan
from robustlr.training._compress._shipped import shipped
from robustlr.training._compress._source import open_source
from robustlr.weights import initialize

_RATES_BY_WIDTH, _MOST_RATE = (0.25, 1.5), 0.02
_TOKENS = 1024  # Of a language model's batch.


def make_plan(config: CompressConfig, stored: dict[str, Any] | None = None) -> Plan:
    """`stored` is the run.json of a run that has begun."""
    if config.quantize != "none":
        require_onnx(f"--quantize {config.quantize}")
    with (devices := Devices(config.mesh, local=True)).loading():
        source = open_source(config, stored)
    if devices.splits_weights:
        params, state = devices.place((source.network.params, source.network.state))
        source = source._replace(network=dataclasses.replace(source.network, params=params, state=state))
    config, dataset, task = source.config, source.dataset, source.task
    if not len(dataset.validation):
        raise ValueError("compress needs a validation split to judge its recovery by. Raise --validation.")
    rows, size = len(dataset.train), min(max(_TOKENS // dataset.input_shape[0], 1), 4) if task.generates else 32
    defaults = {
        "eps": (),
        "calibration_examples": usual_count(source),
        "recover_steps": 200 if task.generates else 1000,
        "batch_size": max(min(size, rows) // devices.count, 1) * devices.count,
        "augment": "shift-flip" if image_side(dataset) >= 24 else "none",
    }
    config = config.filled(defaults).settled()
    if config.radius:
        task.require_attackable("--eps")
        if problem := oversized_radius(dataset.input_shape, config.norm, config.radius, dataset.bounds):
            raise ValueError(f"--eps {problem}")
    check_batches(config, dataset, devices)
    calibration = calibration_batches(source, config.calibration_examples, config.seed)
    budget = candidates(source.outputs, source.network.params, (source.network.state, calibration[0]))
    if budget.least == budget.dense:
        raise ValueError("No kernel of this model can be factorised. In Python, robustlr.layers tells why.")
    plan = Plan(config, source, devices, calibration, dataclasses.replace(budget, speed=config.speed), budget.dense)
    plan = dataclasses.replace(plan, size=_size(plan))
    plan = dataclasses.replace(plan, config=config.filled({"learning_rate": _learning_rate(plan)}))
    if not stored:
        _check_parameters(plan)
        _check_file(plan)
    return plan


def _size(plan: Plan) -> float:
    config, budget = plan.config, plan.budget
    if config.compression is not None:
        return (1 - config.compression) * budget.dense
    fixed, each = estimate_size(plan.as_run(plan.network.params), quantize=config.quantize)
    return max((1e6 * (config.megabytes or 0) - fixed) / each, budget.least)


def _learning_rate(plan: Plan) -> float:
    """Adam moves a row's entries together, so a wider model needs smaller steps. So does a larger window.

    A model that keeps more starts closer to the dense one, and large steps would lose more than they win back.
    """
    layouts = [usage.layout for usage in plan.budget.usages.values()]
    widths = [min(layout.n_in, layout.n_out) * math.prod(layout.window) ** 0.5 for layout in layouts]
    width = np.average(widths, weights=[math.prod(layout.shape) for layout in layouts])
    shrinkage = plan.budget.dense / plan.size
    rate = np.clip(0.02 * shrinkage**2 if plan.task.reads_text else 0.175 * shrinkage, *_RATES_BY_WIDTH) / width
    return float(f"{min(rate, _MOST_RATE):.2g}")


def _check_parameters(plan: Plan) -> None:
    config, budget, folded = plan.config, plan.budget, plan.source.folded
    if config.compression is not None:
        budget.check_reaches(config.compression, "--compression")
    if folded is not None and plan.size >= folded:
        remedy = f"--compression above {math.ceil(1000 * (1 - folded / budget.dense)) / 1000}"
        raise ValueError(
            f"{config.run!r} is that small already: it has {folded:,} of its dense form's {budget.dense:,} parameters. "
            f"Give {remedy if config.compression else 'fewer --megabytes'}, or ship it with `robustlr export`."
        )


def _check_file(plan: Plan) -> None:
    """Converts the model at rank 1, which shows whether it can be quantised, and its least size."""
    config, network, paths = plan.config, plan.network, plan.budget.least_ranks()
    if config.megabytes is None and config.quantize == "none":
        return
    model = network.infer, network.params, network.state, plan.calibration[0][:1]
    ones: dict[str, Any] = dict.fromkeys(("rank", "capacity"), lambda layer: 1)
    least = len(
        shipped(plan, initialize(jax.random.key(0), *model, **ones, where=lambda each: each.path in paths)).content
    )
    if config.megabytes is not None and least > 1e6 * config.megabytes:
        raise ValueError(
            f"--megabytes must be at least {math.ceil(least / 100) / 1e4:g} for this model; got {config.megabytes:g}."
        )

"""A federated run from its options to its report."""

import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from robustlr import models
from robustlr.reports import budget, federation_page
from robustlr.runtime import Progress, hosts
from robustlr.simulation._config import FederateConfig
from robustlr.simulation._plan import Plan, make_plan
from robustlr.simulation._report import make_report
from robustlr.simulation._rounds import Keys, Meter, run_rounds
from robustlr.store import MAY_CHANGE, Guarantee, RunFolder, Secret, checkpoints, decisive, witness

_READERS: dict[str, Callable[[Path], object]] = {"model": checkpoints.read, "adapter": models.load_adapter}


def federate(
    config: FederateConfig,
    out: str | os.PathLike[str],
    *,
    secret: str | bytes | None = None,
    progress: bool = True,
    tensorboard: bool = False,
) -> dict[str, Any]:
    """Trains with all clients in this one job, and writes the run folder: `robustlr federate` in Python.

    The same call again resumes an interrupted run, and returns a finished one's report. For text,
    `models.load_adapter` gives the model from the folder's `adapter`; otherwise `load` does.

    Args:
        config: The options.
        out: The run folder: new, empty, or made by the same options and data.
        secret: Decides the batches and the noise under a budget, and is never stored. By default it is the variable
            ROBUSTLR_SECRET or, as it should be, new from the operating system. Whoever knows it can remove the noise.
        progress: Whether to show progress on standard error.
        tensorboard: As in `train`.

    Returns:
        The contents of report.json.

    Raises:
        ValueError: For a mistake in the options, the data or the folder. Nothing has been written then.
        FloatingPointError: If the weights become non-finite.
    """
    if not isinstance(config, FederateConfig):
        raise TypeError(f"config must be a robustlr.training.FederateConfig, got {type(config).__name__}.")
    folder, source = RunFolder(out, "federate", tensorboard=tensorboard), Secret(secret) if config.epsilon else None
    folder.check_is_ours(config)
    given, stored, told = decisive(config), folder.description(), Progress(progress)
    if stored and stored["given"] == given:  # Its defaults stay those that it began with.
        config = FederateConfig(**stored["config"] | {name: getattr(config, name) for name in MAY_CHANGE})
    plan = make_plan(config, stored)
    with folder.locked():
        folder.check_is_ours(plan.config, plan.digest)
        if new := folder.description() is None:
            description = plan.task.description | {"data": plan.task.description["data"] | {"sha256": plan.digest}}
            head = {"command": "federate", "config": dataclasses.asdict(plan.config), "given": given}
            folder.write_json("run.json", head | description)
        if config.epsilon:
            witness(folder, plan.row_digests, told.say, new=new)
        if not folder.is_finished(folder.path / plan.task.product, _READERS[plan.task.product], told.say):
            _finish(plan, folder, _keys(plan, source), told)
        report = folder.read_json("report.json")
    assert report is not None
    return report


def _finish(plan: Plan, folder: RunFolder, keys: Keys, progress: Progress) -> None:
    config, sizes, meter = plan.config, plan.sizes, Meter(plan)
    guarantee = Guarantee(folder, plan.ledger) if plan.ledger else None
    progress.say(
        f"{config.model} with {config.method}: {len(sizes):,} clients hold {min(sizes):,} to {max(sizes):,} rows, and "
        f"{config.per_round} take {config.local_steps} steps in each of {config.rounds} rounds."
    )
    if guarantee:
        progress.say(
            f"Each row gets epsilon {budget(config.epsilon)} at delta {config.delta:g}. Taken as public: "
            f"{'; '.join(plan.public)}."
        )
    message, history = run_rounds(plan, folder, guarantee, keys, meter, progress)
    if not (product := folder.path / plan.task.product).exists():
        plan.task.export(product, plan.federation.model(plan.params, message))
    hosts.on_first(lambda: _READERS[plan.task.product](product))  # No report, unless the model reads back.
    report = make_report(plan, message, history, guarantee, meter)
    folder.write("report.html", federation_page(report, history))
    folder.write_json("report.json", report)


def _keys(plan: Plan, secret: Secret | None) -> Keys:
    if secret is None:
        return lambda *numbers: functools.reduce(jax.random.fold_in, numbers, plan.key("clients"))
    return functools.partial(secret.key, decisive(plan.config), plan.digest)

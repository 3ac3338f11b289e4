"""A federated run from its options to its report."""

import functools
import os
from typing import Any

import jax

from robustlr.options import FederateConfig
from robustlr.reports import budget, federation_page
from robustlr.runtime import hosts
from robustlr.simulation._plan import Plan, make_plan
from robustlr.simulation._report import make_report
from robustlr.simulation._rounds import Keys, Meter, run_rounds
from robustlr.store import OpenRun, Secret, decisive, run_to_end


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

    Examples:
        >>> from robustlr import training
        >>> config = training.FederateConfig(model="convnet", clients=2, rounds=2, epsilon=6)
        >>> report = training.federate(config, "runs/together", progress=False)
        >>> report["privacy"]["epsilon"] <= 6
        True
    """
    if not isinstance(config, FederateConfig):
        raise TypeError(f"config must be a robustlr.training.FederateConfig, got {type(config).__name__}.")
    return run_to_end(
        "federate",
        config,
        out,
        make_plan=make_plan,
        finish=_finish,
        secret=secret,
        progress=progress,
        tensorboard=tensorboard,
    )


def _finish(plan: Plan, run: OpenRun) -> None:
    config, sizes, meter, (folder, progress, guarantee, secret) = plan.config, plan.sizes, Meter(plan), run
    progress.say(
        f"{config.model} with {config.method}: {len(sizes):,} clients hold {min(sizes):,} to {max(sizes):,} rows, and "
        f"{config.per_round} take {config.local_steps} steps in each of {config.rounds} rounds."
    )
    if config.epsilon:
        progress.say(
            f"Each row gets epsilon {budget(config.epsilon)} at delta {config.delta:g}. Taken as public: "
            f"{'; '.join(plan.public)}."
        )
    message, history = run_rounds(plan, folder, guarantee, _keys(plan, secret), meter, progress)
    if not (product := folder.path / plan.product).exists():
        plan.learner.export(product, plan.federation.model(plan.params, message))
    hosts.on_first(lambda: plan.read_product(product))  # No report, unless the model reads back.
    report = make_report(plan, message, history, guarantee, meter)
    folder.write("report.html", federation_page(report, history))
    folder.write_json("report.json", report)


def _keys(plan: Plan, secret: Secret | None) -> Keys:
    if secret is None:
        return lambda *numbers: functools.reduce(jax.random.fold_in, numbers, plan.key("clients"))
    return functools.partial(secret.key, decisive(vars(plan.config)), plan.digest)

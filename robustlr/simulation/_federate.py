"""A federated run from its options to its report."""

import os
from typing import Any

from robustlr.options import FederateConfig
from robustlr.reports import budget
from robustlr.runtime import hosts
from robustlr.simulation._plan import Plan, make_plan
from robustlr.simulation._report import write_results
from robustlr.simulation._rounds import Meter, run_rounds
from robustlr.simulation._simulated import SimulatedRounds
from robustlr.store import OpenRun, run_to_end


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
    config, sizes, meter, (folder, progress, guarantee, _) = plan.config, plan.sizes, Meter(plan), run
    units = "people" if config.unit == "person" else "rows"
    progress.say(
        f"{config.model} with {config.method}: {len(sizes):,} clients hold {min(sizes):,} to {max(sizes):,} {units}, "
        f"and {config.per_round} train in each of {config.rounds} rounds. Local steps: {config.local_steps}."
    )
    if config.epsilon:
        progress.say(
            f"Each {config.unit} gets epsilon {budget(config.epsilon)} at delta {config.delta:g}. Taken as public: "
            f"{'; '.join(plan.public)}."
        )
    with hosts.noticing_termination() as asked:
        message, history = run_rounds(plan, SimulatedRounds(plan, run, asked), folder, meter, progress)
    not_private = ["training losses", "times", "label counts"] if config.records_training_rows else []
    by_name, rows = dict(zip(plan.names, sizes, strict=True)), sum(sizes) if units == "rows" else None
    privacy = guarantee.report(by_name, plan.public, not_private, config.unit) if guarantee else None
    clients: dict[str, Any] = {"transport": "simulation", "client_names": plan.names}
    clients |= dict.fromkeys(("client_rows", "client_people"))
    clients |= {f"client_{units}": sizes, "label_counts": plan.label_counts, "dropped": []}
    write_results(plan, folder, message, history, meter, privacy=privacy, clients=clients, training_rows=rows)

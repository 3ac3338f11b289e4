"""A run from its options to its report."""

import os
from typing import Any

from robustlr.options import Config
from robustlr.reports import NORM_NAMES, radius, truncation_cost
from robustlr.runtime import Progress
from robustlr.store import (
    OpenRun,
    decisive,
    publish,
    restore_model,
    run_to_end,
    save_model,
    save_text_files,
)
from robustlr.training._frozen import describe_frozen
from robustlr.training._loop import fit
from robustlr.training._monitor import kept_epoch
from robustlr.training._plan import Plan
from robustlr.training._planning import make_plan
from robustlr.training._report import make_report


def train(
    config: Config,
    out: str | os.PathLike[str],
    *,
    secret: str | bytes | None = None,
    progress: bool = True,
    tensorboard: bool = False,
) -> dict[str, Any]:
    """Trains a model on all devices, measures it, and writes the run folder: `robustlr train` in Python.

    The same call again resumes an interrupted run, and returns a finished one's report. `load` gives the model.

    Args:
        config: The options.
        out: The run folder: new, empty, or made by the same options and data.
        secret: With `epsilon`, as in `federate`.
        progress: Whether to show progress on standard error.
        tensorboard: Whether to log to the folder's `tensorboard` too. It needs the extra of that name.

    Returns:
        The contents of report.json.

    Raises:
        ValueError: For a mistake in the options, the data or the folder. Nothing has been written then.
        FloatingPointError: If training stays non-finite.

    Examples:
        >>> from robustlr import training
        >>> config = training.Config(model="convnet", method="dense", epochs=2, attack_examples=0)
        >>> report = training.train(config, "runs/digits", progress=False)
        >>> report["clean_accuracy"] > 0.8
        True
    """
    if not isinstance(config, Config):
        raise TypeError(f"config must be a robustlr.training.Config, got {type(config).__name__}.")
    return run_to_end(
        "train",
        config,
        out,
        make_plan=make_plan,
        finish=finish,
        secret=secret,
        progress=progress,
        tensorboard=tensorboard,
    )


def finish(plan: Plan, run: OpenRun) -> None:
    """Trains as far as the run is unfinished, and writes its model and its report."""
    config, (folder, progress, guarantee, secret) = plan.config, run
    plan = plan.resuming(folder.factorised_kernels())
    _introduce(plan, progress)
    key = secret.key(decisive(vars(config)), guarantee.released) if guarantee and secret else plan.key("steps")
    state, history = fit(plan, folder, key, guarantee, progress)
    model = plan.compacted(state), state.model_state
    if (kept := kept_epoch(plan, history)) is not history[-1]:
        progress.say(f"Keeping the model of epoch {kept['epoch']}, which did best under attack.")
        if not (stored := folder.model if folder.model.exists() else folder.best / str(kept["epoch"])).exists():
            raise ValueError(
                f"{str(stored)!r} is missing. Put it back, or remove the run's checkpoints to train again."
            )
        model = restore_model(stored, *model)
    if plan.text:
        save_text_files(folder, plan.text)
    if not folder.model.exists():
        save_model(folder.model, *model)
    with plan.devices.loading():
        model = restore_model(folder.model, *model)  # The report is of the model as it reads back.
    progress.say("Measuring the model on the test split.")
    params, model_state = plan.devices.place(model)
    report = make_report(plan, params, model_state, history, guarantee)
    if config.method == "svd-prune" and kept["validation_accuracy"] is not None:
        progress.say(truncation_cost(kept["validation_accuracy"], report["validation_accuracy"]))
    publish(folder, report)


def _introduce(plan: Plan, progress: Progress) -> None:
    config, dataset, layers = plan.config, plan.dataset, plan.layers()
    kind = f"up to {dataset.input_shape[0]} tokens" if plan.text else f"shape {dataset.input_shape}"
    trained = f"{plan.training_size:,} {'people to train on' if config.unit == 'person' else 'training'}"
    progress.say(
        f"{config.data}: {trained}, {len(dataset.validation):,} validation and "
        f"{len(dataset.test):,} test examples of {kind}, {plan.task.introduction()}. {plan.task.advice()}".rstrip()
    )
    for note in (*dataset.notes, *["The pictures stream from disk."] * dataset.streams, _size(plan)):
        progress.say(note)
    if config.attack_examples:
        progress.say(f"The report will attack it at {NORM_NAMES[config.norm]} {', '.join(map(radius, config.eps))}.")
    if plan.frozen:
        progress.say(describe_frozen(plan.frozen, [usage.path for usage in plan.usages]))
    if (
        plan.cycles
        and config.compression
        and plan.parameters(layers) < (1 - config.compression) * plan.dense_parameters
    ):
        progress.say("That is already smaller than --compression asks, and ranks never grow beyond their start.")
    if config.epsilon:
        progress.say(
            f"Each {'person' if config.unit == 'person' else 'training row'} gets epsilon {config.epsilon:g}. The "
            "validation and test rows count as public."
        )


def _size(plan: Plan) -> str:
    config, layers = plan.config, plan.layers()
    name = f"{config.model} of {config.warm_start}" if plan.warm_start else config.model
    text = f"{name}: {plan.dense_parameters:,} parameters"
    if ranks := [max(layer.rank) for layer in layers if layer.rank]:
        text += f"; {plan.parameters(layers):,} with {len(ranks)} of {len(layers)} kernels at rank {max(ranks)} or less"
    return f"{text}, from {config.start}." if plan.low_rank else f"{text}."

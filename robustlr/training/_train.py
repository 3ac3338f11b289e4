"""A run from its options to its report."""

import dataclasses
import os
from typing import Any

from robustlr.data import for_pixels
from robustlr.models import READING, model_seed
from robustlr.reports import NORM_NAMES, radius, truncation_cost
from robustlr.runtime import Progress
from robustlr.store import (
    Guarantee,
    RunFolder,
    Secret,
    checkpoints,
    data_digest,
    decisive,
    publish,
    restore_model,
    row_digests,
    save_model,
    with_earlier_defaults,
    witness,
)
from robustlr.training._config import Config
from robustlr.training._frozen import describe_frozen
from robustlr.training._loop import fit
from robustlr.training._monitor import kept_epoch
from robustlr.training._plan import Plan, make_plan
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
    """
    if not isinstance(config, Config):
        raise TypeError(f"config must be a robustlr.training.Config, got {type(config).__name__}.")
    folder, source = RunFolder(out, tensorboard=tensorboard), Secret(secret) if config.epsilon else None
    stored, told = folder.description(), Progress(progress)
    folder.check_is_ours(config)
    plan = make_plan(with_earlier_defaults(config, stored), stored)
    digest = data_digest(plan.dataset, dataclasses.asdict(plan.config))
    earlier = {run.option: run.digest for run in (plan.warm_start, plan.teacher) if run}
    with folder.locked():
        folder.check_is_ours(plan.config, digest, earlier)
        if new := folder.description() is None:
            folder.write_json("run.json", _description(plan, digest) | {"earlier_runs_sha256": earlier})
        if config.epsilon:
            witness(folder, row_digests(plan.dataset.train), told.say, new=new)
        if not folder.is_finished(folder.model, checkpoints.read, told.say):
            _finish(plan, folder, source, told)
        report = folder.read_json("report.json")
    assert report is not None
    return report


def _description(plan: Plan, digest: str) -> dict[str, Any]:
    dataset = plan.dataset
    return {
        "config": dataclasses.asdict(plan.config),
        "architecture": plan.architecture,
        "reading": READING,
        "model_seed": model_seed(plan.warm_start.description) if plan.warm_start else plan.config.seed,
        "data": {
            "sha256": digest,
            "input_shape": dataset.input_shape,
            "classes": dataset.classes,
            "bounds": dataset.bounds,
            "preprocessing": dataset.preprocessing or for_pixels(dataset.input_shape, dataset.bounds),
        },
    }


def _finish(plan: Plan, folder: RunFolder, secret: Secret | None, progress: Progress) -> None:
    config, dataset, layers = plan.config, plan.dataset, plan.layers()
    progress.say(
        f"{config.data}: {len(dataset.train):,} training, {len(dataset.validation):,} validation and "
        f"{len(dataset.test):,} test examples of shape {dataset.input_shape}, in {len(dataset.classes)} classes."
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

    guarantee, key = None, plan.key("steps")
    if (ledger := plan.ledger()) and secret:
        guarantee = Guarantee(folder, ledger)
        key = secret.key(decisive(config), guarantee.released)
        progress.say(
            f"Each training row gets epsilon {config.epsilon:g}. The validation and test rows count as public."
        )
    state, history = fit(plan, folder, key, guarantee, progress)
    model = plan.compacted(state), state.model_state
    if (kept := kept_epoch(plan, history)) is not history[-1]:
        progress.say(f"Keeping the model of epoch {kept['epoch']}, which did best under attack.")
        if not (stored := folder.model if folder.model.exists() else folder.best / str(kept["epoch"])).exists():
            raise ValueError(
                f"{str(stored)!r} is missing. Put it back, or remove the run's checkpoints to train again."
            )
        model = restore_model(stored, *model)
    if not folder.model.exists():
        save_model(folder.model, *model)
    model = restore_model(folder.model, *model)  # The report is of the model as it reads back.
    progress.say("Measuring the model on the test split.")
    params, model_state = plan.devices.replicate(model)
    report = make_report(plan, params, model_state, history, guarantee)
    if config.method == "svd-prune" and kept["validation_accuracy"] is not None:
        progress.say(truncation_cost(kept["validation_accuracy"], report["validation_accuracy"]))
    publish(folder, report)


def _size(plan: Plan) -> str:
    config, layers = plan.config, plan.layers()
    name = f"{config.model} of {config.warm_start}" if plan.warm_start else config.model
    text = f"{name}: {plan.dense_parameters:,} parameters"
    if ranks := [max(layer.rank) for layer in layers if layer.rank]:
        text += f"; {plan.parameters(layers):,} with {len(ranks)} of {len(layers)} kernels at rank {max(ranks)} or less"
    return f"{text}, from {config.start}." if plan.low_rank else f"{text}."

"""A run of `compress`, from its options to its report."""

import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any

from robustlr._tree import PyTree
from robustlr.deploy import stored_model
from robustlr.options import CompressConfig
from robustlr.reports import likeness_status, threat
from robustlr.runtime import Progress, hosts, release_freed_memory
from robustlr.store import (
    OpenRun,
    RunFolder,
    checkpoints,
    publish,
    restore_model,
    run_to_end,
    save_model,
    save_text_files,
)
from robustlr.training._compress._likeness import Likeness
from robustlr.training._compress._plan import Plan
from robustlr.training._compress._planning import make_plan
from robustlr.training._compress._recovery import recover
from robustlr.training._compress._report import make_report
from robustlr.training._compress._shipped import shipped
from robustlr.training._compress._source import is_run
from robustlr.training._compress._start import first_model, fits
from robustlr.weights import factors_in

First = Callable[[Plan, Likeness, Progress], tuple[PyTree, list[dict[str, Any]]]]

_VALIDATION_EXAMPLES = 256
_VALIDATION_TOKENS = 2048  # In their place, for a language model.


def compress(config: CompressConfig, out: str | os.PathLike[str], *, progress: bool = True) -> dict[str, Any]:
    """Makes a trained model small, exports it and measures that file: `robustlr compress` in Python.

    It chooses ranks as `robustlr.compress` does, and then trains the factors to give the dense model's answers. Labels
    serve only the report. The same call again resumes an interrupted run, and returns a finished one's report.

    Args:
        config: The options.
        out: The run folder: new, empty, or made by the same options, model and data.
        progress: Whether to show progress on standard error.

    Returns:
        The contents of report.json.

    Raises:
        ValueError: For a mistake in the options, the data or the folder, or a size that the model cannot reach.

    Examples:
        >>> from robustlr import training
        >>> config = training.Config(model="convnet", method="dense", epochs=2, attack_examples=0)
        >>> dense = training.train(config, "runs/digits", progress=False)
        >>> config = training.CompressConfig(model="runs/digits", compression=0.5, recover_steps=0)
        >>> training.compress(config, "runs/small", progress=False)["compression"]["rate"] >= 0.5
        True
    """
    if not isinstance(config, CompressConfig):
        raise TypeError(f"config must be a robustlr.training.CompressConfig, got {type(config).__name__}.")
    if hosts.count() > 1:
        raise ValueError("compress runs on the devices of one host. Start it without joining the others.")
    begun = RunFolder(out).read_json("run.json")
    if config.model and begun and begun["config"].get("run") == config.model and not is_run(config.model):
        raise ValueError(f"The run {config.model!r} is no longer there. Say where it is now with --model.")
    if config.model and is_run(config.model):
        config = dataclasses.replace(config, model=None, run=config.model)  # type: ignore[arg-type]
    return run_to_end(
        "compress", config, out, make_plan=make_plan, finish=finish, secret=None, progress=progress, tensorboard=False
    )


def _validation_likeness(plan: Plan) -> Likeness:
    """On a random part of the validation split, small enough to look at often."""
    validation = plan.dataset.validation
    count = math.ceil(_VALIDATION_TOKENS / validation.x.shape[1]) if plan.task.generates else _VALIDATION_EXAMPLES
    return Likeness(plan, validation.sample(plan.config.seed, count))


def finish(plan: Plan, run: OpenRun, first: First = first_model) -> None:
    """`first` gives the model that recovery starts from."""
    folder, progress, state = run.folder, run.progress, plan.network.state
    _introduce(plan, progress)
    if plan.source.text:
        save_text_files(folder, plan.source.text)
    likeness = _validation_likeness(plan)
    params, curve = _start(plan, folder, first, likeness, progress)
    start = likeness.judged(params)
    progress.say(f"Before recovery: {likeness_status(start)}.")
    kept = 0
    history: list[dict[str, Any]] = []
    if plan.config.recover_steps and factors_in(params):
        recovered, history = recover(plan, params, folder, likeness, progress)
        decisive = "attacked_divergence" if plan.config.radius else "divergence"
        before, after = (figures[decisive] for figures in (start, history[-1]["validation"]))
        if after is not None and after <= (math.inf if before is None else before) and fits(plan, recovered):
            params, kept = recovered, plan.config.recover_steps
        else:
            progress.say("Recovery gave no better model of this size, so the one from before is kept.")
    if not folder.model.exists():
        save_model(folder.model, params, state)
    with plan.devices.loading():
        params = restore_model(folder.model, params, state)[0]  # The report is of the model as it reads back.
    release_freed_memory()
    progress.say("Exporting the model, and measuring that file on the test split.")
    small = shipped(plan, params)
    small.write(folder.path / "export")
    recovery = {"steps": kept, "seconds": round(sum(row["seconds"] for row in history), 2)}
    validation = {"dense": likeness.of(None)[0], "start": start}
    course = {"curve": curve, "recovery": recovery, "validation": validation}
    publish(folder, make_report(plan, params, small) | course)


def _start(
    plan: Plan, folder: RunFolder, first: First, likeness: Likeness, progress: Progress
) -> tuple[PyTree, list[Any]]:
    """The first model, which is stored so that a resumed run does not calibrate again."""
    path, network = folder.path / "start", plan.network
    if not path.exists():
        params, curve = first(plan, likeness, progress)
        checkpoints.save(path, {"params": params, "state": network.state}, notes={"curve": curve})
    try:
        stored = checkpoints.read(path)
    except checkpoints.DamagedCheckpointError:
        raise ValueError(f"{str(path)!r} is damaged. Remove it, and repeat the command.") from None
    with plan.devices.loading():
        params = stored_model(stored, network, plan.describe()["data"])[0]
    return plan.devices.place(params), stored.notes["curve"]


def _introduce(plan: Plan, progress: Progress) -> None:
    config, dataset = plan.config, plan.dataset
    progress.say(
        f"{config.data}: {len(dataset.train):,} training, {len(dataset.validation):,} validation and "
        f"{len(dataset.test):,} test examples, {'' if dataset.has_labels else 'without labels, '}"
        f"{plan.task.introduction()}."
    )
    for note in dataset.notes:
        progress.say(note)
    if config.radius:
        progress.say(f"Keeping it robust at {threat({'norm': config.norm, 'eps': config.radius})}.")
    dense = plan.budget.dense
    progress.say(
        f"{config.run or config.model}: {dense:,} parameters, of which {min(int(plan.size), dense):,} may stay."
    )

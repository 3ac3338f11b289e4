"""Turns options into a run that is ready to start. Every mistake in them is found here, before any long work."""

import bisect
import dataclasses
import math
from typing import Any

import jax
import numpy as np

from robustlr import data
from robustlr._checks import draws_noise
from robustlr.data import channel_statistics
from robustlr.models import (
    READER_VERSION,
    Checkpoint,
    Network,
    build,
    find_checkpoint,
    is_import_path,
    is_pretrained,
    model_key,
    text_network,
)
from robustlr.options import PRESETS, SECOND_ORDER, Config, LowRankOptions, OptimizerOptions, flag
from robustlr.runtime import Devices
from robustlr.store import has_stored_defaults, plan_ledger
from robustlr.tasks import Task, default_model, default_text_model, load_task, names_text_model, readable, training_size
from robustlr.training import _frozen
from robustlr.training._baselines import check_kernels
from robustlr.training._batch_checks import check_batches
from robustlr.training._defaults import A_TENTH, has_no_size, with_defaults
from robustlr.training._earlier_run import EarlierRun, read_earlier, read_warm_start
from robustlr.training._plan import Plan
from robustlr.training._text import read_text, text_defaults
from robustlr.weights import Usage, default_min_rank, factors_in, kernels, survey

MOST_STEPS = 10**9  # Of a whole run, which counts them in 32 bits.
_ROOM_TO_CHOOSE = 1.5  # Under --compression, the model starts at least this many times its final size.


def make_plan(config: Config, stored: dict[str, Any] | None = None) -> Plan:
    """`stored` is the run.json of a run that has begun."""
    with (devices := Devices(config.mesh)).loading():
        plan = _plan_on(devices, config, stored)
    if not devices.splits_weights:
        return plan
    params, state = devices.place((plan.network.params, plan.network.state))
    return dataclasses.replace(plan, network=dataclasses.replace(plan.network, params=params, state=state))


def _plan_on(devices: Devices, config: Config, stored: dict[str, Any] | None) -> Plan:
    is_resolved = has_stored_defaults(config, stored)
    config, warm = (config, None) if config.warm_start is None else read_warm_start(config)
    reading = stored["reading"] if stored else READER_VERSION
    teacher = None if config.teacher is None else read_earlier(config, "teacher")
    if not config.model:
        config = config.filled({"model": default_text_model(config)})
    earlier_runs = [run for run in (warm, teacher) if run]
    reads_text = warm.task.reads_text if warm else bool(config.model) and names_text_model(config.model)
    if teacher and teacher.task.reads_text != reads_text:
        raise ValueError(f"Of --teacher {config.teacher!r} and --model, only one is a text model. Take two of a kind.")
    text = checkpoint = None
    if reads_text:
        dataset, task, text = read_text(config, warm, teacher, reading)
    else:
        config, dataset, task, checkpoint = _read_arrays(config, stored, warm, earlier_runs, reading)
    if not is_resolved:
        _check_task(config, task)
    for earlier in earlier_runs:
        earlier.check_suits(config, dataset, text)
    from_checkpoint = _is_dense_checkpoint(warm, config.model) if warm else checkpoint is not None
    takes_a_tenth = not is_resolved and not text and from_checkpoint and has_no_size(config)
    if not is_resolved:
        config = config.filled({"task": task.name} | ({} if task.attackable else {"attack_examples": 0, "eps": ()}))
        inherited = warm.defaults(config) if warm else None
        own = text_defaults(config, dataset, task, text) if text else A_TENTH if takes_a_tenth else None
        pretrained = bool(checkpoint or warm or text)
        config = with_defaults(config, dataset, pretrained=pretrained, inherited=inherited, own=own)
    config = config.settled()
    check_batches(config, dataset, devices)
    _check_steps(config, training_size(dataset, config))

    network = warm.network if warm else text_network(text) if text else _new_network(config, dataset, task, reading)
    architecture = warm.description["architecture"] if warm else checkpoint.architecture if checkpoint else config.model
    usages, frozen = _kernels_of(config, network, dataset.train.take(slice(2)).inputs())
    plan = Plan(config, dataset, task, architecture, network, usages, devices, frozen, warm, teacher, text=text)
    if takes_a_tenth:
        plan = _leaving_room(plan)
    if plan.config.compression is not None and not is_resolved:
        plan = _reaching_compression(plan, plan.config.compression)
    _check_plan(plan)
    return dataclasses.replace(plan, ledger=plan_ledger(config, [config.batch_size / plan.training_size], [plan.steps]))


def _read_arrays(
    config: Config, stored: dict[str, Any] | None, warm: EarlierRun | None, earlier_runs: list[EarlierRun], reading: int
) -> tuple[Config, data.Dataset, Task, Checkpoint | None]:
    """`config` with its model, the data that is no text, its task, and the pretrained model if there is one."""
    # Before the data, which may be slow.
    checkpoint = _checkpoint(config.model, reading) if config.model and not warm else None
    if not stored and earlier_runs and earlier_runs[0].reads_alike(config):
        stored = earlier_runs[0].description  # Its model needs the inputs that it was trained on.
    dataset, task = load_task(config.filled({"task": warm.task.name}) if warm else config, stored)
    if not config.model:
        config = config.filled({"model": default_model(dataset, config.preset)})
        try:
            checkpoint = _checkpoint(config.model, reading)
        except ValueError as error:
            raise ValueError(f"{error} It is the default for photos; --model cnn needs no download.") from None
    if checkpoint and dataset.bounds is None:
        raise ValueError(f"model {config.model!r} needs images with pixels in [0, 1], or whole numbers up to 255.")
    return config, dataset, warm.task if warm else task, checkpoint


def _check_task(config: Config, task: Task) -> None:
    """Refuses attacks and teachers where the task has no use for them."""
    for name in filter(config.is_given, ("adversarial", "eps")):
        task.require_attackable(flag(name))
    if config.teacher:
        task.require_logits("--teacher")
    if config.is_given("attack_examples") and config.attack_examples:
        task.require_attackable("--attack-examples")
    if "adversarial" in PRESETS.get(config.preset or "", {}):
        task.require_attackable(f"--preset {config.preset}, which trains against an attack,")


def _check_steps(options: OptimizerOptions, rows: int) -> None:
    if (steps := options.epochs * (rows // options.batch_size)) > MOST_STEPS:
        raise ValueError(f"--epochs {options.epochs:,} makes {steps:,} steps, and a run may have {MOST_STEPS:,}.")


def _kernels_of(config: Config, network: Network, pair: np.ndarray) -> tuple[list[Usage], frozenset[str]]:
    """How the network uses its parameters, and which are frozen. Its training mode has been traced on two examples."""
    if config.penalty and draws_noise(network.steady, network.params, network.state, pair, jax.random.key(0)):
        raise ValueError(
            "The model draws noise other than Flax's dropout in training, which --penalty would count as curvature. "
            "Remove that noise, or leave out --penalty."
        )
    usages = survey(network.infer, network.params, (network.state, pair[:1]))
    frozen = _frozen.frozen_paths(config, [usage.path for usage in usages])
    check_kernels(config.method, kernels(usages).values())
    return usages, frozen | {path for path, usage in kernels(usages).items() if usage.stack in frozen}


def _check_plan(plan: Plan) -> None:
    config = plan.config
    if config.has_factors and not (plan.low_rank or plan.frozen):
        reasons = "; ".join(f"{layer.path}: {layer.reason}" for layer in plan.layers()[:4])
        raise ValueError(f"No kernel of the model can be factorised ({reasons}). Lower --rank, or use --method dense.")
    if config.optimizer in SECOND_ORDER or config.method in ("cayley", "projected"):
        plan.state_template()  # Refuses constants that make no game, and masks that match nothing.


def _is_dense_checkpoint(run: EarlierRun, model: str) -> bool:
    """Only a checkpoint has another name than its architecture, and it need no longer be at hand."""
    return not factors_in(run.params) and run.description["architecture"] != model


def _checkpoint(name: str, reading: int) -> Checkpoint | None:
    return find_checkpoint(name, reading) if not is_import_path(name) and is_pretrained(name) else None


def _new_network(config: Config, dataset: data.Dataset, task: Task, reading: int) -> Network:
    mean, std = channel_statistics(readable(dataset, config).train)
    network = build(
        model_key(config.seed),
        config.model,
        dataset.input_shape,
        task.outputs,
        solver=config.solver_arguments(),
        classes=task.classes,
        reading=reading,
        copies=2 if config.has_factors else 5,  # With gradients and Adam's moments.
        mean=mean,
        std=std,
        width=config.width,
    )
    return network.followed_by(task.last_layer)


def _leaving_room(run: Plan) -> Plan:
    """A size that nobody asked for takes no more than the usual rank would: a narrow model cannot spare it."""
    usual = dataclasses.replace(run.config, rank=LowRankOptions.usual_values()["rank"])
    most = 1 - run.parameters(dataclasses.replace(run, config=usual).layers()) / run.dense_parameters
    share = min(A_TENTH["compression"], math.floor(100 * most) / 100)
    return dataclasses.replace(run, config=dataclasses.replace(run.config, compression=share))


def _reaching_compression(run: Plan, compression: float) -> Plan:
    """`run` with a starting rank from which truncation can reach the size that was asked for."""
    budget = (1 - compression) * run.dense_parameters
    ranks = [run.config.rank] if run.config.rank else sorted({round(2 ** (quarter / 4)) for quarter in range(4, 45)})
    candidates = [dataclasses.replace(run, config=dataclasses.replace(run.config, rank=rank)) for rank in ranks]
    feasible = [candidate for candidate in candidates if _smallest(candidate) < budget]
    if not feasible:
        most = math.floor(1000 * (1 - min(map(_smallest, candidates)) / run.dense_parameters)) / 1000
        raise ValueError(
            f"--compression must be at most {most} for this model, whose dense layers and least ranks set a "
            f"floor; got {compression}." + (" A lower --rank may allow more." if run.config.rank else "")
        )
    if not run.config.truncates:
        return _largest_within(run, budget, max(candidate.config.rank or 1 for candidate in feasible))
    return max(feasible, key=lambda candidate: min(run.parameters(candidate.layers()), _ROOM_TO_CHOOSE * budget))


def _largest_within(run: Plan, budget: float, most: int) -> Plan:
    """`run` at the highest fixed rank that fits."""

    def at(rank: int) -> Plan:
        return dataclasses.replace(run, config=dataclasses.replace(run.config, rank=rank))

    rank = bisect.bisect(range(1, most + 1), budget, key=lambda rank: run.parameters(at(rank).layers()))
    return at(max(rank, 1))


def _smallest(run: Plan) -> int:
    floors = {path: default_min_rank(usage.layout) for path, usage in kernels(run.usages).items()}
    least = {layer.path: [min(r, floors[layer.path]) for r in layer.rank] for layer in run.layers() if layer.rank}
    return run.parameters(run.layers(least))

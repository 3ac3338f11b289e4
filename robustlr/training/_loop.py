"""The training loop.

What happens at a step depends only on the step's number and the checkpointed state, never on the clock, so
that a resumed run repeats an unbroken one exactly. Under a privacy budget it does not: its key is new, and steps
that were charged are never repeated.
"""

import dataclasses
import time
from typing import Any

import jax
import numpy as np

from robustlr.optim import end_cycle
from robustlr.reports import epoch_summary, step_status
from robustlr.runtime import Progress, hosts
from robustlr.store import KEPT_CHECKPOINTS, Guarantee, RunFolder, save_model
from robustlr.training._capacity import capacities_of, ranks_of, refit_capacities
from robustlr.training._feed import batches
from robustlr.training._measure import Meter
from robustlr.training._monitor import History, Monitor, best_epoch
from robustlr.training._plan import Plan
from robustlr.training._second_order import diagnostics
from robustlr.training._step import Tally, TrainState

CHECKPOINT_SECONDS = 300.0  # Within an epoch; every epoch also ends with a checkpoint.
LOOK_EVERY = 10  # Steps between reading the tally, which makes the host wait for the devices.
_MOST_SKIPS_IN_A_ROW = 20


def fit(
    plan: Plan, folder: RunFolder, key: jax.Array, guarantee: Guarantee | None, progress: Progress
) -> tuple[TrainState, History]:
    """Trains to the last step, from the folder's newest checkpoint if it has one."""
    config, devices, per_epoch = plan.config, plan.devices, plan.steps_per_epoch
    with devices.loading():
        stored = folder.load_checkpoint(plan.state_template, progress.say)
    first, state, history = stored or (0, plan.first_state(), [])
    state, key = devices.place(state), devices.replicate(key)
    del stored
    step, meter = plan.step(guarantee.ledger if guarantee else None), Meter(plan)
    monitor = Monitor(plan) if config.monitor_examples else None
    if guarantee and guarantee.resume(first, plan.steps) > first:
        progress.say(f"{guarantee.released - first} steps were charged but not stored. They stay counted.")
        first = guarantee.released
        history += [] if first % per_epoch else [_summary(plan, meter, state, first, guarantee) | {"seconds": None}]
    if first:
        progress.say(f"Resuming at step {first} of {plan.steps}.")
    if monitor and first < plan.steps:
        monitor.recheck(folder.best, state, history)
    folder.write_metrics(history)
    began = saved = time.monotonic()

    with progress.bar(first, plan.steps) as bar, hosts.noticing_termination() as asked:
        for index, examples in batches(plan, first):
            batch = index % per_epoch
            stale = False  # Whether the curvature is to be collected again.
            if plan.cycles and index and (batch == 0 or index == plan.adaptive_steps):
                fitted = refit_capacities(plan, state, index)
                stale = batch == 0 or fitted is not state
                state = devices.place(fitted)

            due = config.refresh_every and (stale or index % config.refresh_every == 0)
            refresh = {"refresh": True} if due else {}
            state = step(state, key, index, *examples, _augments(plan, index), **refresh)
            done, ends_epoch = index + 1, batch + 1 == per_epoch
            if done == plan.adaptive_steps or (ends_epoch and done < plan.adaptive_steps):
                params, optimizer_state = end_cycle(state.params, state.optimizer_state)
                state = devices.place(dataclasses.replace(state, params=params, optimizer_state=optimizer_state))

            bar.update()
            if not (ends_epoch or (batch + 1) % LOOK_EVERY == 0 or (asked.is_set() and hosts.count() == 1)):
                continue
            tally = jax.device_get(state.tally)
            _check_finite(tally, done, ends_epoch, folder)
            stops = hosts.anywhere(asked.is_set())
            overdue = hosts.anywhere(time.monotonic() - saved > CHECKPOINT_SECONDS) and not tally.skipped_in_a_row
            stores = ends_epoch or stops or overdue
            if not guarantee:
                status = step_status(tally.loss / max(tally.taken, 1), ranks_of(plan, state))
                bar.set_postfix_str(status, refresh=False)
            elif stores:
                guarantee.charge([0], done - guarantee.released, done)
            if ends_epoch:
                row = _summary(plan, meter, state, done, guarantee)
                if monitor:
                    row["checkup"] = monitor.examine(state.params, state.model_state, history, done)
                history.append(
                    row | {"seconds": round(time.monotonic() - began, 2) if plan.config.records_training_rows else None}
                )
                progress.say(epoch_summary(history[-1], config.epochs))
                state = dataclasses.replace(state, tally=devices.replicate(plan.empty_tally()))
                began = time.monotonic()
            if stores:
                _check_weights(state, done, folder)
                if ends_epoch and config.keep == "best":
                    _keep_best(plan, folder, state, history)
                folder.save_checkpoint(done, state, history)
                folder.write_metrics(history)
                saved = time.monotonic()
            if stops:
                progress.say(f"Stopped after step {done}, which is stored. The same command resumes the run.")
                raise hosts.terminated()
    return state, history


def _keep_best(plan: Plan, folder: RunFolder, state: TrainState, history: History) -> None:
    """Stores the model if it is the best. A run may resume from any checkpoint that is left, so their bests stay."""
    if best_epoch(plan, history) is history[-1]:
        save_model(folder.vacate_best(history[-1]["epoch"]), plan.compacted(state), state.model_state)
    bests = (best_epoch(plan, history[: max(len(history) - back, 0)]) for back in range(KEPT_CHECKPOINTS + 1))
    folder.prune_best({row["epoch"] for row in bests if row})


def _augments(plan: Plan, index: int) -> bool:
    """Whether a step needs the bases' gradients. Cycles restart with each epoch, and none begins on a last step."""
    if not plan.cycles:
        return plan.low_rank
    batch = index % plan.steps_per_epoch
    if index + 1 >= plan.adaptive_steps or batch + 1 == plan.steps_per_epoch:
        return False
    return batch % (plan.config.coefficient_steps + 1) == 0


def _summary(plan: Plan, meter: Meter, state: TrainState, done: int, guarantee: Guarantee | None) -> dict[str, Any]:
    tally, ranks = jax.device_get(state.tally), ranks_of(plan, state)
    loss, accuracy, others = None, None, {}
    if len(plan.dataset.validation):
        scores = meter.score(state.params, state.model_state, plan.dataset.validation)
        loss, accuracy, others = scores.loss, plan.task.accuracy(scores), plan.task.epoch_figures(scores)
    row: dict[str, Any] = {
        "epoch": done // plan.steps_per_epoch,
        "step": done,
        "loss": float(tally.loss / tally.taken) if plan.config.records_training_rows and tally.taken else None,
        "accuracy": None if guarantee or not plan.task.classes else float(tally.accuracy / tally.taken),
        "validation_loss": loss,
        "validation_accuracy": accuracy,
        **others,
        "skipped_steps": int(tally.skipped),
        "parameters": plan.parameters(plan.layers(ranks)),
        "ranks": ranks,
        "capacities": capacities_of(state),
        **diagnostics(state.optimizer_state),
    }
    if guarantee:
        (row["epsilon"],) = guarantee.ledger.spent()
    if tally.penalty is not None:
        row["penalty"], row["penalty_weight"] = (tally.penalty / tally.taken).tolist()
    return row


def _check_finite(tally: Tally, done: int, ends_epoch: bool, folder: RunFolder) -> None:
    stuck = tally.skipped_in_a_row >= _MOST_SKIPS_IN_A_ROW or (ends_epoch and tally.skipped_in_a_row > tally.taken)
    if stuck or not np.isfinite(tally.loss):
        raise _diverged("the loss or its gradient stayed non-finite", done, folder)


def _check_weights(state: TrainState, done: int, folder: RunFolder) -> None:
    if not all(np.isfinite(leaf).all() for leaf in map(hosts.whole, jax.tree.leaves(state.params))):
        raise _diverged("the weights became non-finite", done, folder)


def _diverged(what: str, done: int, folder: RunFolder) -> FloatingPointError:
    return FloatingPointError(
        f"Training stopped at step {done}: {what}. Earlier checkpoints in {str(folder.path)!r} are intact. "
        "Try a lower --learning-rate, with a new --out."
    )

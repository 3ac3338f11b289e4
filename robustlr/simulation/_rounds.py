"""The loop over rounds. Under a budget each is charged before it is seen, and none is ever seen twice."""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from robustlr._compile import jit
from robustlr.federated import Message
from robustlr.reports import budget
from robustlr.runtime import Progress, hosts
from robustlr.simulation._clients import Clients, Job
from robustlr.simulation._plan import Plan
from robustlr.store import Guarantee, RunFolder
from robustlr.tasks import Scores

History = list[dict[str, Any]]
Keys = Callable[[int, int, int], jax.Array]  # Of a round, an exchange and a client.


class Meter:
    """Measures a message's model on public rows."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._score = jit(lambda params, message, x: plan.learner.score(plan.federation.model(params, message), x))

    def __call__(self, message: Message, part: str) -> tuple[float | None, float | None]:
        """The mean loss, if it is finite, and the accuracy."""
        plan, message = self._plan, Message(message.arrays, message.round)  # One program for all phases.
        batches = plan.learner.batches(arrays := plan.arrays[part])
        inputs = ({name: batch.cut(array[batch.rows]) for name, array in arrays.items()} for batch in batches)
        scores = Scores.of_examples(batches, (self._score(plan.params, message, x) for x in inputs))
        return scores.loss, plan.learner.task.accuracy(scores)


def run_rounds(
    plan: Plan, folder: RunFolder, guarantee: Guarantee | None, keys: Keys, meter: Meter, progress: Progress
) -> tuple[Message, History]:
    config, message, first = plan.config, plan.first, 0
    history: History = []
    if stored := folder.load_checkpoint(lambda: _state(plan.first), progress.say):
        first, state, history = stored
        message = Message(state["arrays"], state["round"], int(state["phase"]))
    if guarantee:
        lost, first = guarantee.resume(first, config.rounds) - first, guarantee.released
        if lost:
            progress.say(f"{lost} round(s) were charged but not stored. They stay counted, and are not repeated.")
    if first:
        progress.say(f"Resuming after round {first} of {config.rounds}.")
    folder.write_metrics(history)
    clients, server = Clients(plan), jit(plan.federation.server_step)

    with progress.bar(first, config.rounds, unit="round") as bar, hosts.noticing_termination() as asked:
        for index in range(first, config.rounds):
            began, chosen = time.monotonic(), plan.schedule[index].tolist()
            message, figures, finite = _round(plan, clients, server, message, index, guarantee, keys)
            if guarantee:
                guarantee.charge(chosen, sum(plan.federation.exchanges(config.local_steps)), index + 1)
            if not finite or not all(np.isfinite(array).all() for array in message.arrays.values()):
                raise FloatingPointError(
                    f"Training stopped in round {index + 1}: the weights became non-finite. Earlier checkpoints in "
                    f"{str(folder.path)!r} are intact. Try a lower --learning-rate, with a new --out."
                )
            row = {"round": index + 1, "clients": chosen, **figures}
            row |= {"seconds": round(time.monotonic() - began, 2) if plan.config.records_training_rows else None}
            row |= dict.fromkeys(("validation_loss", "validation_accuracy", "epsilon"))
            if (index + 1) % config.measure_every == 0 or index + 1 == config.rounds:
                row["validation_loss"], row["validation_accuracy"] = meter(message, "validation")
                row["epsilon"] = max(guarantee.ledger.spent()) if guarantee else None
                progress.say(_spoken(row, config.rounds))
            history.append(row)
            folder.save_checkpoint(index + 1, _state(message), history)
            folder.write_metrics(history)
            bar.update()
            if hosts.anywhere(asked.is_set()):
                progress.say(f"Stopped after round {index + 1}, which is stored. The same command resumes the run.")
                raise hosts.terminated()
    return message, history


def _round(
    plan: Plan, clients: Clients, server: Any, message: Message, index: int, guarantee: Guarantee | None, keys: Keys
) -> tuple[Message, dict[str, Any], bool]:
    """The next message, the round's figures, and whether all updates were finite. The server leaves others out."""
    config, chosen = plan.config, plan.schedule[index].tolist()
    rate = config.learning_rate * (1 - index / config.rounds if config.schedule == "linear" else 1)
    weights = np.array([plan.sizes[client] if config.weighting == "rows" else 1 for client in chosen], "f")
    noise = [guarantee.ledger.accounts[client].noise_multiplier if guarantee else 0.0 for client in chosen]
    updates: Any = [None] * len(chosen)
    down, up, finite = 0, 0, True
    for exchange in range(len(plan.federation.exchanges(config.local_steps))):
        jobs = list(map(Job, chosen, (keys(index, exchange, client) for client in chosen), noise, updates))
        updates, infos = zip(*clients.run(message, rate, jobs), strict=True)
        down, up = down + len(chosen) * _bytes(message.arrays), up + _bytes(updates)
        stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *updates)
        finite &= all(np.isfinite(array).all() for array in stacked.values())
        message = server(jax.random.fold_in(plan.key("server"), index), plan.params, message, stacked, weights)
    figures = {"bytes_down": down, "bytes_up": up, "loss": None, "nonfinite_examples": None}
    if plan.config.records_training_rows:
        total = jax.tree.map(lambda *arrays: np.sum(arrays).item(), *infos)
        figures |= {"loss": total.loss / max(total.examples, 1), "nonfinite_examples": total.nonfinite}
    return message, figures, finite


def _state(message: Message) -> dict[str, Any]:
    return {"arrays": message.arrays, "round": message.round, "phase": np.int32(message.phase)}


def _bytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def _spoken(row: dict[str, Any], rounds: int) -> str:
    facts = [f"accuracy {row['validation_accuracy']:.1%}"]
    facts += [] if row["validation_loss"] is None else [f"loss {row['validation_loss']:.4f}"]
    facts += [] if row["epsilon"] is None else [f"epsilon {budget(row['epsilon'])}"]
    return f"Round {row['round']}/{rounds}: held-out {', '.join(facts)}"

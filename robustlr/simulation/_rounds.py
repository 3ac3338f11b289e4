"""The loop over rounds, with its measurements and checkpoints, whoever trains in them."""

from typing import Any, Protocol

import numpy as np

from robustlr._compile import jit
from robustlr.federated import Message
from robustlr.reports import budget
from robustlr.runtime import Progress, hosts
from robustlr.simulation._setup import Setup
from robustlr.store import RunFolder
from robustlr.tasks import Scores

History = list[dict[str, Any]]


class Rounds(Protocol):
    """The clients and the server's step."""

    def resume(self, checkpointed: int) -> int:
        """The index of the next round."""

    def play(self, message: Message, index: int) -> tuple[Message | None, dict[str, Any]]:
        """The next message, or None if training has diverged, and the round's figures."""

    def spent(self) -> float | None:
        """The largest epsilon so far."""

    def must_stop(self) -> bool:
        """Whether the job has been asked to end."""


class Meter:
    """Measures a message's model on public rows."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._score = jit(lambda params, message, x: setup.learner.score(setup.federation.model(params, message), x))

    def __call__(self, message: Message, part: str) -> tuple[float | None, float | None]:
        """The mean loss, if it is finite, and the accuracy."""
        setup, message = self._setup, Message(message.arrays, message.round)  # One program for all phases.
        batches = setup.learner.batches(arrays := setup.arrays[part])
        inputs = ({name: batch.cut(array[batch.rows]) for name, array in arrays.items()} for batch in batches)
        scores = Scores.of_examples(batches, (self._score(setup.params, message, x) for x in inputs))
        return scores.loss, setup.learner.task.accuracy(scores)


def run_rounds(
    setup: Setup, rounds: Rounds, folder: RunFolder, meter: Meter, progress: Progress
) -> tuple[Message, History]:
    config, message, first = setup.config, setup.first, 0
    history: History = []
    if stored := folder.load_checkpoint(lambda: _state(setup.first), progress.say):
        first, state, history = stored
        message = Message(state["arrays"], state["round"], int(state["phase"]), state.get("velocity", {}))
    if first := rounds.resume(first):
        progress.say(f"Resuming after round {first} of {config.rounds}.")
    folder.write_metrics(history)

    with progress.bar(first, config.rounds, unit="round") as bar:
        for index in range(first, config.rounds):
            after, figures = rounds.play(message, index)
            if after is None or not all(np.isfinite(array).all() for array in after.arrays.values()):
                raise FloatingPointError(
                    f"Training stopped in round {index + 1}: the weights became non-finite. Earlier checkpoints in "
                    f"{str(folder.path)!r} are intact. Try a lower --learning-rate, with a new --out."
                )
            message, row = after, {"round": index + 1, **figures}
            row |= dict.fromkeys(("validation_loss", "validation_accuracy", "epsilon"))
            if (index + 1) % config.measure_every == 0 or index + 1 == config.rounds:
                row["validation_loss"], row["validation_accuracy"] = meter(message, "validation")
                row["epsilon"] = rounds.spent()
                progress.say(_spoken(row, config.rounds))
            history.append(row)
            folder.save_checkpoint(index + 1, _state(message), history)
            folder.write_metrics(history)
            bar.update()
            if rounds.must_stop():
                progress.say(f"Stopped after round {index + 1}, which is stored. The same command resumes the run.")
                raise hosts.terminated()
    return message, history


def _state(message: Message) -> dict[str, Any]:
    state = {"arrays": message.arrays, "round": message.round, "phase": np.int32(message.phase)}
    return state | ({"velocity": message.velocity} if message.velocity else {})


def _spoken(row: dict[str, Any], rounds: int) -> str:
    facts = [f"accuracy {row['validation_accuracy']:.1%}"]
    facts += [] if row["validation_loss"] is None else [f"loss {row['validation_loss']:.4f}"]
    facts += [] if row["epsilon"] is None else [f"epsilon {budget(row['epsilon'])}"]
    return f"Round {row['round']}/{rounds}: held-out {', '.join(facts)}"

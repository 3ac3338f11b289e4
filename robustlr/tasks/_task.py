"""What every task has."""

import abc
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from robustlr.data import Batch, Dataset, Target, in_order


@dataclasses.dataclass(frozen=True)
class Task(abc.ABC):
    """What a model is for: the meaning of its outputs, their loss, the figures to report and the answers to print.

    `outputs` are the model's for a batch, and `y` has the batch's targets.

    Attributes:
        name: As `--task` takes it.
        takes_quantities: Whether its targets are read as real numbers. Otherwise they are class indices.
        reads_text: Whether its inputs are packed tokens.
        generates: Whether it answers with text.
        classes: The name of each output, if the outputs are the logits of classes.
    """

    name: ClassVar[str]
    takes_quantities: ClassVar[bool] = False
    reads_text: ClassVar[bool] = False
    generates: ClassVar[bool] = False

    classes: tuple[str, ...] = ()

    @classmethod
    def suits(cls, target: Target) -> bool:
        """Whether a target of numbers calls for this task, where the user names none."""
        return False

    @classmethod
    def for_data(cls, dataset: Dataset, y: np.ndarray) -> Self:
        """It may read the targets `y` and no rows of `dataset`. Under a privacy budget they are the public ones."""
        return cls(dataset.classes)

    @classmethod
    def from_facts(cls, facts: dict[str, Any]) -> Self:
        return cls(tuple(facts["classes"]))

    def facts(self) -> dict[str, Any]:
        """What run.json and an export's model.json say of it, under `data`."""
        return {"task": self.name, "classes": self.classes, "target": None}

    def introduction(self) -> str:
        """Ends the sentence that tells the user about the data."""
        return f"in {len(self.classes)} classes"

    def advice(self) -> str:
        """A sentence for a user who may have meant to train for another task, or none."""
        return ""

    @property
    def outputs(self) -> int:
        return len(self.classes)

    def last_layer(self, outputs: jax.Array) -> jax.Array:
        """A fixed function that becomes the end of the model, in its exports too."""
        return outputs

    @property
    def attackable(self) -> bool:
        return bool(self.classes) and not self.reads_text

    def labels(self, y: jax.Array) -> jax.Array:
        """The right index for each vector of logits, or `UNLABELLED` where none is asked for."""
        return y

    @abc.abstractmethod
    def score(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        """`[3, rows]`: each row's summed loss, its right answers, and all its answers."""

    def loss(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        """`[rows]`: the loss to train on."""
        return mean_losses(self.score(outputs, y))

    def accuracy(self, scores: "Scores") -> float | None:
        """None for a task whose answers are neither right nor wrong."""
        return float(scores.right.sum() / max(scores.answers.sum(), 1))

    def epoch_figures(self, scores: "Scores") -> dict[str, Any]:
        """What an epoch's metrics say of the validation split, besides its loss and accuracy."""
        return {}

    def figures(self, scores: "Scores", y: np.ndarray) -> dict[str, Any]:
        """The entries of report.json that tell how good the model is on the test split."""
        return {"clean_accuracy": self.accuracy(scores), "perplexity": None, "class_accuracy": [], "metrics": []}

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        """Each row's answer."""
        return outputs.argmax(-1)

    def columns(self) -> list[str]:
        """The header of what `predict` prints, after the input's name."""
        return ["answer"]

    def lines(self, outputs: np.ndarray, top: int) -> list[list[str]]:
        """What `predict` prints for one example's outputs: at most `top` lines of cells."""
        return [[str(self.decode(outputs))]]

    def require_classes(self, what: str) -> None:
        if not self.classes:
            raise ValueError(f"{what} needs a model of classes, and this one's task is {self.name}.")

    def require_logits(self, what: str) -> None:
        self.require_classes(what)

    def require_attackable(self, what: str) -> None:
        if self.reads_text:
            raise ValueError(
                f"{what} is not for text: an attack moves an input by a small distance, and tokens cannot be moved so."
            )
        self.require_classes(what)


def mean_losses(scores: jax.Array) -> jax.Array:
    """`[rows]`: each row's loss for one answer, from `Task.score`."""
    total, _, answers = scores
    return total / jnp.maximum(answers, 1)


class Scores(NamedTuple):
    """`Task.score` for every row of a split."""

    losses: np.ndarray
    right: np.ndarray
    answers: np.ndarray

    @classmethod
    def of_examples(cls, batches: Sequence[Batch], scores: Iterable[jax.Array]) -> "Scores":
        """From the scores of each of `data.scoring_batches`, in the order of the examples."""
        return cls(*in_order(batches, (np.asarray(each, float).T for each in scores)).T.copy())

    @property
    def loss(self) -> float | None:
        """The mean over all answers; None if it is not finite."""
        mean = self.losses.sum() / max(self.answers.sum(), 1)
        return float(mean) if np.isfinite(mean) else None

"""Choosing one of several classes, or one of a question's choices."""

import dataclasses
import re
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.special import softmax

from robustlr.attacks import is_correct
from robustlr.tasks._task import Scores, Task

_FEW_CLASSES = 20


@dataclasses.dataclass(frozen=True)
class Classification(Task):
    """The outputs are logits, and the loss is the cross-entropy."""

    name: ClassVar[str] = "classification"

    def advice(self) -> str:
        numeric = len(self.classes) > _FEW_CLASSES and all(re.match(r"\W*\d", name) for name in self.classes)
        return "For a quantity, give plain numbers and --task regression." * numeric

    def loss(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(outputs.astype(jnp.float32), y)

    def score(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        losses = self.loss(outputs, y)
        return jnp.stack([losses, is_correct(outputs, y), jnp.ones_like(losses)])

    def figures(self, scores: Scores, y: np.ndarray) -> dict[str, Any]:
        counts, hits = (np.bincount(y, weights, len(self.classes)).tolist() for weights in (None, scores.right))
        by_class = [
            {"class": name, "accuracy": hit / count if count else None, "examples": count}
            for name, hit, count in zip(self.classes, hits, counts, strict=True)
        ]
        return super().figures(scores, y) | {"class_accuracy": by_class}

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        return np.array(self.classes, object)[outputs.argmax(-1)]

    def columns(self) -> list[str]:
        return ["class", "probability"]

    def lines(self, outputs: np.ndarray, top: int) -> list[list[str]]:
        probabilities = softmax(outputs)
        likeliest = np.argsort(-probabilities, kind="stable")[:top]
        return [[self.classes[index], f"{probabilities[index]:.6f}"] for index in likeliest]


@dataclasses.dataclass(frozen=True)
class TextClassification(Classification):
    """The classes of texts, or of pairs of them."""

    reads_text: ClassVar[bool] = True

    def advice(self) -> str:
        return ""


@dataclasses.dataclass(frozen=True)
class MultipleChoice(TextClassification):
    """An encoder's one output scores a pair of a context and an ending. Only `federate` trains it."""

    name: ClassVar[str] = "multiple-choice"

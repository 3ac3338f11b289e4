"""Predicting each token of a text from those before it."""

import dataclasses
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from robustlr.data import UNLABELLED
from robustlr.tasks._classification import Classification
from robustlr.tasks._task import Scores, Task

_MOST_LOSS = 700  # Its exponential is still a float.


@dataclasses.dataclass(frozen=True)
class NextToken(Task):
    """The outputs are logits `[rows, tokens, vocabulary]`. `y` has each token's id, or `UNLABELLED` to pass it over."""

    name: ClassVar[str] = "language-model"
    reads_text: ClassVar[bool] = True
    generates: ClassVar[bool] = True

    def introduction(self) -> str:
        return "for a language model"

    def require_logits(self, what: str) -> None:
        pass

    def labels(self, y: jax.Array) -> jax.Array:
        return jnp.pad(y[:, 1:], [(0, 0), (0, 1)], constant_values=UNLABELLED)

    def score(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        following = self.labels(y)
        scores = Classification().score(outputs, jnp.maximum(following, 0))
        return jnp.where(following != UNLABELLED, scores, 0).sum(-1)

    def epoch_figures(self, scores: Scores) -> dict[str, Any]:
        return {"validation_perplexity": _perplexity(scores)}

    def figures(self, scores: Scores, y: np.ndarray) -> dict[str, Any]:
        """Its accuracy is one of tokens and not of examples, so it is among the `metrics`."""
        named = {"perplexity": _perplexity(scores), "next-token accuracy": self.accuracy(scores)}
        metrics = [{"name": name, "value": value} for name, value in named.items()]
        own = {"clean_accuracy": None, "perplexity": named["perplexity"], "metrics": metrics}
        return super().figures(scores, y) | own

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        """Its answers are written token by token, and are texts already."""
        return outputs

    def columns(self) -> list[str]:
        return ["continuation"]


def _perplexity(scores: Scores) -> float | None:
    return None if scores.loss is None or scores.loss > _MOST_LOSS else math.exp(scores.loss)

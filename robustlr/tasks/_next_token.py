"""Predicting each token of a text from those before it."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp

from robustlr.tasks._classification import Classification
from robustlr.tasks._task import Task

NOT_PREDICTED = -1


@dataclasses.dataclass(frozen=True)
class NextToken(Task):
    """The outputs are logits `[rows, tokens, vocabulary]`. `y` has each token's id, or `NOT_PREDICTED`."""

    name: ClassVar[str] = "language-model"

    def score(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        following = y[:, 1:]
        scores = Classification().score(outputs[:, :-1], jnp.maximum(following, 0))
        return jnp.where(following != NOT_PREDICTED, scores, 0).sum(-1)

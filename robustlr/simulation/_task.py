"""A model with its rows, its loss and its export: all that the rounds need to know about a kind of data."""

import abc
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from robustlr._tree import PyTree
from robustlr.data import Pool

Arrays = dict[str, Any]

CALIBRATION_ROWS = 256


class Task(abc.ABC):
    """One kind of data.

    Attributes:
        params: The model before any adapter.
        targets, head, everything: Regular expressions for the kernels to adapt, for the head, and for `dense`.
        description: What run.json says about the model and the data.
        product: The finished model's name in the run folder.
    """

    product: str
    params: PyTree
    targets: str | None
    head: str | None
    everything: str
    description: dict[str, Any]

    @abc.abstractmethod
    def encode(self, pool: Pool, *, training: bool) -> Arrays:
        """The rows as arrays."""

    @abc.abstractmethod
    def apply(self, params: PyTree, inputs: Any) -> jax.Array:
        """The model on what `sample` gives."""

    @abc.abstractmethod
    def sample(self, public: Arrays) -> Any:
        """Real inputs, for calibration."""

    @abc.abstractmethod
    def score(self, params: PyTree, batch: Arrays, key: jax.Array | None = None) -> jax.Array:
        """`[3, rows]`: each row's summed loss, its right answers, and all its answers. A key is for training."""

    @abc.abstractmethod
    def batching(self, train: Arrays) -> tuple[Any, np.ndarray | None]:
        """The `microbatch` and `lengths` of `privacy.gradient`."""

    @abc.abstractmethod
    def batches(self, arrays: Arrays) -> Iterator[tuple[Arrays, int]]:
        """Batches of few shapes for `score`, and how many of their rows are real."""

    @abc.abstractmethod
    def export(self, path: Path, params: PyTree) -> None:
        """Stores the finished model."""

    def loss(self, params: PyTree, example: Arrays, key: jax.Array) -> jax.Array:
        total, _, count = self.score(params, jax.tree.map(lambda x: x[None], example), key)[:, 0]
        return total / jnp.maximum(count, 1)


def graded(logits: jax.Array, y: jax.Array) -> jax.Array:
    losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), y)
    return jnp.stack([losses, (logits.argmax(-1) == y) & jnp.isfinite(losses), jnp.ones_like(losses)])


def class_numbers(pool: Pool, classes: tuple[str, ...]) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(classes)}
    return np.array([numbers[label] for label in pool.columns["label"].tolist()], np.int32)

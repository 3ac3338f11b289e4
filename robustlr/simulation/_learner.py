"""A model together with its task, and with the way in which rows become its inputs."""

import abc
from pathlib import Path
from typing import Any

import jax
import numpy as np

from robustlr._tree import PyTree
from robustlr.data import Batch, Pool, Split, channel_statistics, for_pixels
from robustlr.store import checkpoints
from robustlr.tasks import Task, mean_losses

Arrays = dict[str, Any]
Facts = dict[str, Any]  # All that a learner needs to know of the data, in the types of JSON.

CALIBRATION_ROWS = 256


class Learner(abc.ABC):
    """All that the rounds need to know about one kind of input.

    Attributes:
        task: It scores the model's outputs.
        params: The model before any adapter.
        targets, head, everything: Regular expressions for the kernels to adapt, for the head, and for `dense`.
        description: What run.json says about the model and the data.
        product: The finished model's name in the run folder.
    """

    task: Task
    product: str
    params: PyTree
    targets: str | None
    head: str | None
    everything: str
    description: dict[str, Any]

    def files(self) -> dict[str, bytes]:
        """What decides the model's answers besides its weights, such as a tokenizer."""
        return {}

    def in_public_shape(self, train: Arrays) -> Arrays:
        """The same rows, padded in a way that none of them decides."""
        return train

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
        """The task's scores of the model on a batch. A key is for training."""

    @abc.abstractmethod
    def batching(self, train: Arrays, *, fill: bool = True) -> tuple[Any, np.ndarray | None]:
        """The `microbatch` and `lengths` of `privacy.gradient`."""

    @abc.abstractmethod
    def batches(self, arrays: Arrays) -> list[Batch]:
        """Batches of few shapes for `score`."""

    @abc.abstractmethod
    def export(self, path: Path, params: PyTree) -> None:
        """Stores the finished model."""

    def read_product(self, path: Path) -> object:
        return checkpoints.read(path)

    def loss(self, params: PyTree, example: Arrays, key: jax.Array) -> jax.Array:
        return mean_losses(self.score(params, jax.tree.map(lambda x: x[None], example), key))[0]


def facts_of(public: Pool, classes: tuple[str, ...]) -> Facts:
    facts: Facts = {"task": public.task, "classes": classes}
    if "text" in public.columns:
        offered = {"choices": max(map(len, public.columns["choices"]))} if "choices" in public.columns else {}
        return facts | {"columns": public.names} | offered
    x = public.columns["x"]
    mean, std = channel_statistics(Split(x, np.zeros(len(x), np.int32)))
    facts |= {"input_shape": x.shape[1:], "bounds": public.bounds, "dtype": x.dtype.name}
    facts["preprocessing"] = public.preprocessing or for_pixels(x.shape[1:], public.bounds)
    return facts | {"mean": mean.tolist(), "std": std.tolist()}


def is_text(facts: Facts) -> bool:
    return "columns" in facts


def class_numbers(pool: Pool, classes: tuple[str, ...]) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(classes)}
    return np.array([numbers[label] for label in pool.columns["label"].tolist()], np.int32)

"""Describing an input by a vector, as a backbone without a classifier does."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from robustlr.tasks._task import Scores, Task


@dataclasses.dataclass(frozen=True)
class Features(Task):
    """The outputs are features, which no label scores. Only `compress` makes such a run."""

    name: ClassVar[str] = "features"

    def introduction(self) -> str:
        return "for a model that gives features"

    def score(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.zeros((3, len(outputs)))

    def accuracy(self, scores: Scores) -> None:
        return None

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        return outputs

    def columns(self) -> list[str]:
        return ["features"]

    def lines(self, outputs: np.ndarray, top: int) -> list[list[str]]:
        return [[f"[{', '.join(f'{value:.6g}' for value in outputs)}]"]]

"""Predicting a number."""

import dataclasses
import re
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from robustlr.data import Dataset, Target
from robustlr.tasks._task import Scores, Task

_FEW_VALUES = 20
_NAME_OF_CLASSES = re.compile(r"(?:^|[\W_])(class|category|code|id|type)(?:$|[\W_])", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Regression(Task):
    """The one output is in the target's own units. The loss is the squared error over the target's variance.

    Attributes:
        target: Its name.
        mean, std: Those of its training values or, under a privacy budget, of its public ones.
    """

    name: ClassVar[str] = "regression"
    takes_quantities: ClassVar[bool] = True

    target: str = "y"
    mean: float = 0.0
    std: float = 1.0

    @classmethod
    def suits(cls, target: Target) -> bool:
        """Many different numbers are a quantity, unless they are whole and look like the numbers of classes."""
        values, rows = sorted(target.counts), sum(target.counts.values())
        if not all(value.is_integer() for value in values):
            return len(values) > min(_FEW_VALUES, max(rows // 2, 2))
        if len(values) <= _FEW_VALUES or not target.of_table or _NAME_OF_CLASSES.search(target.name):
            return False
        if values[0] not in (0, 1) or values[-1] >= 2 * len(values) or rows < 2 * len(values):
            return True
        # These may be the numbers of classes. A count is told by its tail of rare values, and by its smooth histogram.
        counts = np.array([target.counts.get(value, 0) for value in range(int(values[0]), int(values[-1]) + 1)])
        excess = counts - counts.mean()
        return np.mean(counts <= counts.mean() / 4) >= 0.15 and excess[1:] @ excess[:-1] > excess @ excess / 2

    @classmethod
    def for_data(cls, dataset: Dataset, y: np.ndarray) -> Self:
        y = y.astype(float)
        if y.min() == y.max():
            raise ValueError(f"The target {dataset.target} is always {y[0]:g}, so there is nothing to learn.")
        return cls(target=str(dataset.target), mean=float(y.mean()), std=float(y.std()))

    @classmethod
    def from_facts(cls, facts: dict[str, Any]) -> Self:
        target = facts["target"]
        return cls(target=target["name"], mean=target["mean"], std=target["std"])

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"target": {"name": self.target, "mean": self.mean, "std": self.std}}

    def introduction(self) -> str:
        return f"for regression on {self.target}"

    def advice(self) -> str:
        return "If its numbers stand for classes, give --task classification."

    def require_classes(self, what: str) -> None:
        raise ValueError(
            f"{what} needs a model of classes, and this one's task is regression. If the numbers of {self.target} "
            "stand for classes, train with --task classification."
        )

    @property
    def outputs(self) -> int:
        return 1

    def last_layer(self, outputs: jax.Array) -> jax.Array:
        return self.mean + self.std * outputs.astype(jnp.float32)

    def score(self, outputs: jax.Array, y: jax.Array) -> jax.Array:
        losses = jnp.square((outputs[:, 0] - y) / self.std)
        return jnp.stack([losses, jnp.zeros_like(losses), jnp.ones_like(losses)])

    def accuracy(self, scores: Scores) -> None:
        return None

    def figures(self, scores: Scores, y: np.ndarray) -> dict[str, Any]:
        """R² is 1 less the mean squared error over the variance of the test split's targets."""
        error, variance = None if scores.loss is None else scores.loss * self.std**2, float(y.astype(float).var())
        explained = None if error is None or not variance else 1 - error / variance
        metrics = [{"name": "R²", "value": explained}, {"name": "RMSE", "value": error and error**0.5}]
        return super().figures(scores, y) | {"metrics": metrics}

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[..., 0]

    def columns(self) -> list[str]:
        return [self.target]

    def lines(self, outputs: np.ndarray, top: int) -> list[list[str]]:
        return [[np.format_float_positional(outputs[0], trim="-")]]

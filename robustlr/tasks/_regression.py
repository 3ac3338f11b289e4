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
# An untrained network gives outputs of size 1, which are noise. With this factor it starts near the targets' mean, and
# is slower to fit the noise of a small table. At 0.01 it fits nonlinear targets less well.
_GAIN = 0.03


@dataclasses.dataclass(frozen=True)
class Regression(Task):
    """The one output is in the target's own units. The loss is the squared error over the target's variance.

    Attributes:
        target: Its name.
        mean, std: Those of its training values or, under a privacy budget, of its public ones.
        gain: The standard deviations for one unit of the network's own output.
    """

    name: ClassVar[str] = "regression"
    takes_quantities: ClassVar[bool] = True

    target: str = "y"
    mean: float = 0.0
    std: float = 1.0
    gain: float = _GAIN

    @classmethod
    def suits(cls, target: Target) -> bool:
        """Many different numbers are a quantity, unless they are whole and look like the numbers of classes."""
        values, rows = sorted(target.counts), sum(target.counts.values())
        if not all(value.is_integer() for value in values):
            return len(values) > min(_FEW_VALUES, max(rows // 2, 2))
        if len(values) <= _FEW_VALUES or not target.of_table or _NAME_OF_CLASSES.search(target.name):
            return False
        # Classes are numbered from 0 or 1 without a gap, and none is rare. A count or an age has rare values.
        numbered = values[0] in (0, 1) and values[-1] - values[0] + 1 == len(values)
        usual = rows / len(values)
        return not (numbered and usual >= 2 and min(target.counts.values()) >= usual / 4)

    @classmethod
    def for_data(cls, dataset: Dataset) -> Self:
        y = dataset.train.y.astype(float)
        if y.min() == y.max():
            raise ValueError(f"The target {dataset.target} is always {y[0]:g}, so there is nothing to learn.")
        return cls(target=str(dataset.target), mean=float(y.mean()), std=float(y.std()))

    @classmethod
    def from_facts(cls, facts: dict[str, Any]) -> Self:
        target = facts["target"]
        return cls(target=target["name"], mean=target["mean"], std=target["std"], gain=target["gain"])

    def facts(self) -> dict[str, Any]:
        return super().facts() | {
            "target": {"name": self.target, "mean": self.mean, "std": self.std, "gain": self.gain}
        }

    def introduction(self) -> str:
        return f"for regression on {self.target}. If its numbers stand for classes, give --task classification."

    @property
    def outputs(self) -> int:
        return 1

    def last_layer(self, outputs: jax.Array) -> jax.Array:
        return self.mean + self.gain * self.std * outputs.astype(jnp.float32)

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

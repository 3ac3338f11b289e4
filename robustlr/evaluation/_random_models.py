"""What an evaluation does differently for a random model: an example is not right or wrong, but right so often.

A verdict is then a pair of numbers: the point's `standing` on the common draws, by which points are compared, and its
share of correct answers on fresh ones, which is reported.
"""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from robustlr._compile import jit
from robustlr.attacks import Diagnostics, drawn_verdicts, example_keys, standing
from robustlr.evaluation._batches import Assignment, Attempt, Batches, Setting
from robustlr.evaluation._scoreboard import Scoreboard


class RandomBatches(Batches):
    def examine(self, index: np.ndarray) -> tuple[np.ndarray, Diagnostics]:
        numbers, x, y = self._examples(index)
        return self._unpad(_judge(self.setting, numbers, x, y, x)[0], index), super().examine(index)[1]

    def _verdict(self, task: Assignment, point: jax.Array, nonfinite: jax.Array, key: jax.Array | None) -> Attempt:
        point = self.devices.spread(point)
        verdicts, length = _judge(self.setting, task.number, task.x, task.y, point)
        return jax.device_get(Attempt(point, verdicts, length, nonfinite))


@dataclasses.dataclass(kw_only=True)
class RandomScoreboard(Scoreboard):
    """An example is attacked until every common draw is wrong.

    Attributes:
        lowest: The standing of each example's point.
        shares: `[examples, stages]`, as in `EnsembleResult`.
    """

    lowest: np.ndarray
    shares: np.ndarray

    stored = *Scoreboard.stored, "lowest", "shares"

    @classmethod
    def of(cls, x: np.ndarray, stages: int) -> Self:
        lowest, shares = np.zeros(len(x), np.float32), np.zeros((len(x), stages), np.float32)
        return cls(**vars(Scoreboard.new(x)), lowest=lowest, shares=shares)

    @property
    def moved(self) -> np.ndarray:
        return self.perturbation > 0

    @property
    def accuracy(self) -> float:
        return float(self.shares[:, -1].mean())

    def start(self, index: np.ndarray, verdicts: np.ndarray) -> None:
        self.lowest[index], self.shares[index] = verdicts[:, 0], verdicts[:, 1:]
        super().start(index, verdicts[:, 0] > 0)

    def record(self, index: int, point: np.ndarray, verdict: Any, length: float, nonfinite: int, carry: bool) -> None:
        if self.survived[index] > self.stage and verdict[0] < self.lowest[index]:
            self.adversarial[index], self.perturbation[index] = point, length
            self.lowest[index], self.shares[index, self.stage :] = verdict
            self.unsaved.add(index)
        super().record(index, point, verdict[0] <= 0, length, nonfinite, carry)

    def verdicts(self, key: Any) -> dict[str, np.ndarray]:
        robust, survived = jax.device_get(drawn_verdicts(key, self.shares))
        return {"robust": robust, "survived": survived, "shares": self.shares}


@jit
def _judge(setting: Setting, numbers: jax.Array, x: jax.Array, y: jax.Array, point: jax.Array) -> tuple[Any, Any]:
    problem = dataclasses.replace(setting.pose(setting.key, x, y), keys=example_keys(setting.key, numbers))
    verdicts = jnp.stack([standing(problem.answers(point), y), problem.verdict(point)], 1)
    return verdicts, problem.threat.length(point - x)

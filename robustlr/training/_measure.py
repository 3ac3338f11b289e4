"""A model's scores on a split, and its accuracy under attack."""

import dataclasses
import functools
from typing import Any, Protocol

import jax
import numpy as np

from robustlr._compile import jit
from robustlr._tree import PyTree
from robustlr.attacks import APGD, SEARCH_DRAWS, EnsembleResult, full_precision
from robustlr.data import Dataset, Split, as_inputs, scoring_batches
from robustlr.evaluation import default_batch_size, evaluate
from robustlr.models import Network, drawn_logits
from robustlr.options import CompressConfig, Config
from robustlr.runtime import Devices, hosts
from robustlr.tasks import Scores, Task
from robustlr.weights import factored


class Measured(Protocol):
    """The plan of `train` or of `compress`."""

    @property
    def config(self) -> Config | CompressConfig: ...
    @property
    def dataset(self) -> Dataset: ...
    @property
    def task(self) -> Task: ...
    @property
    def network(self) -> Network: ...
    @property
    def devices(self) -> Devices: ...


class Meter:
    """Measures in float32 whatever the training precision, since rounding can hide gradients from attacks."""

    def __init__(self, plan: Measured) -> None:
        self._plan, self._random = plan, plan.network.draw is not None
        self._infer = factored(plan.network.draw or plan.network.infer)
        self._score = jit(self._score_batch, out_shardings=plan.devices.replicated)

    @full_precision
    def score(self, params: PyTree, state: PyTree, split: Split) -> Scores:
        """The task's scores of each example. For a random model, the means over draws."""
        size, devices = self._plan.config.batch_size, self._plan.devices
        batches = scoring_batches(split.x, size)
        examples = (devices.spread(tuple(map(batch.cut, devices.read(split, batch.rows)))) for batch in batches)
        scores = (self._score(params, state, x, y, n * size) for n, (x, y) in enumerate(examples))
        return Scores.of_examples(batches, scores)

    def robustness(self, params: PyTree, state: PyTree, split: Split) -> list[dict[str, Any]]:
        """The rows of the report's `robust_accuracy`, from radius 0 upwards, under the APGD stages of `quick`.

        An example that has no gradient for them to follow meets Square too. One that is broken stays broken at every
        larger radius, and is not attacked again. All radii have one batch size, and so share their compiled programs.
        A random model's figures are expected accuracies, and an example is broken once every draw is wrong.
        """
        config, x, rows = self._plan.config, split.inputs(), []
        model = jax.random.key(np.uint32(config.seed)), self._logits, jax.tree.map(_local, (params, state))
        options: dict[str, Any] = {
            "norm": config.norm,
            "bounds": self._plan.dataset.bounds,
            "channels_first": False,
            "progress": False,
        }
        options |= {"batch_size": min(default_batch_size(x), config.batch_size), "stochastic": self._random}
        alive, troubled = self.score(params, state, split).right, np.zeros(len(split), bool)
        accuracy = 1.0
        for eps in sorted({0.0, *config.eps}):
            warnings = []
            if eps and (index := np.flatnonzero(alive)).size:
                result = evaluate(*model, x[index], split.y[index], eps=eps, ensemble="quick", **options)
                alive[index] = _shares(result)
                if (masked := index[(alive[index] > 0) & result.diagnostics.zero_gradient]).size:
                    blind = evaluate(*model, x[masked], split.y[masked], eps=eps, ensemble=["square"], **options)
                    alive[masked] = np.minimum(alive[masked], _shares(blind))
                troubled[index] |= result.nonfinite_gradients > 0
                warnings = [dataclasses.asdict(found) for found in result.warnings if found not in result.notes]
            accuracy = min(accuracy, float(alive.mean()))
            row = {"attack": "apgd", "norm": config.norm, "eps": eps, "accuracy": accuracy}
            row |= {"examples": len(split), "steps": APGD.steps, "nonfinite_examples": int(troubled.sum())}
            rows.append(row | {"warnings": warnings})
        return rows

    def _logits(self, model: tuple[PyTree, PyTree], x: jax.Array, *key: jax.Array) -> jax.Array:
        return self._infer(*model, x, *key)

    def _score_batch(self, params: PyTree, state: PyTree, x: jax.Array, y: jax.Array, first: int) -> jax.Array:
        score, model = self._plan.task.score, functools.partial(self._infer, params, state)
        if not self._random:
            return score(model(as_inputs(x)), y)
        draws = drawn_logits(
            model, jax.random.key(np.uint32(self._plan.config.seed)), as_inputs(x), SEARCH_DRAWS, first
        )
        return jax.vmap(score, (0, None))(draws, y).mean(0)


def _shares(result: EnsembleResult) -> np.ndarray:
    """How often each example is right under attack: 0 or 1, unless the model is random."""
    return result.robust if result.shares is None else result.shares[:, -1]


def _local(x: jax.Array) -> Any:
    """This host's copy."""
    if not x.is_fully_replicated:
        return hosts.whole(x)
    return x if x.is_fully_addressable else x.addressable_data(0)

"""A model's accuracy on a split, clean and under attack."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from robustlr._tree import PyTree
from robustlr.attacks import APGD, LOSSES, SEARCH_DRAWS, EnsembleResult, correct_share, full_precision, is_correct
from robustlr.data import Split, as_inputs
from robustlr.evaluation import default_batch_size, evaluate
from robustlr.models import drawn_logits
from robustlr.training._plan import Plan
from robustlr.weights import factored


class Meter:
    """Measures in float32 whatever the training precision, since rounding can hide gradients from attacks."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._random = plan, plan.network.draw is not None
        self._infer = factored(plan.network.draw or plan.network.infer)
        self._score = jax.jit(self._score_batch, out_shardings=plan.devices.replicated)

    @full_precision
    def score(self, params: PyTree, state: PyTree, split: Split) -> tuple[np.ndarray, np.ndarray]:
        """Each example's loss, and whether it is classified correctly. For a random model, the means over draws."""
        results, done = [], 0
        for x, y, real in self._plan.devices.batches(split, self._plan.config.batch_size):
            results.append(np.asarray(self._score(params, state, x, y, done))[:, :real])
            done += real
        losses, correct = np.concatenate(results, axis=1)
        return losses, correct.astype(float) if self._random else correct > 0

    def robustness(self, params: PyTree, state: PyTree, split: Split) -> list[dict[str, Any]]:
        """The rows of the report's `robust_accuracy`, from radius 0 upwards, under the APGD stages of `quick`.

        An example that has no gradient for them to follow meets Square too. One that is broken stays broken at every
        larger radius, and is not attacked again. All radii have one batch size, and so share their compiled programs.
        A random model's figures are expected accuracies, and an example is broken once every draw is wrong.
        """
        config, x, rows = self._plan.config, split.inputs(), []
        model = jax.random.key(np.uint32(config.seed)), self._logits, jax.tree.map(_local, (params, state))
        options = {"norm": config.norm, "bounds": self._plan.dataset.bounds, "channels_first": False, "progress": False}
        options |= {"batch_size": min(default_batch_size(x), config.batch_size), "stochastic": self._random}
        alive, troubled = self.score(params, state, split)[1].astype(float), np.zeros(len(split), bool)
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
        if self._random:
            model, key = (
                functools.partial(self._infer, params, state),
                jax.random.key(np.uint32(self._plan.config.seed)),
            )
            logits = drawn_logits(model, key, as_inputs(x), SEARCH_DRAWS, first).astype(jnp.float32)
            losses = jax.vmap(LOSSES["cross-entropy"], (0, None))(logits, y)
            return jnp.stack([losses.mean(0), correct_share(logits, y)])
        logits = self._infer(params, state, as_inputs(x)).astype(jnp.float32)
        return jnp.stack([LOSSES["cross-entropy"](logits, y), is_correct(logits, y)])


def _shares(result: EnsembleResult) -> np.ndarray:
    """How often each example is right under attack: 0 or 1, unless the model is random."""
    return result.robust if result.shares is None else result.shares[:, -1]


def _local(replicated: jax.Array) -> jax.Array:
    """This host's copy."""
    return replicated if replicated.is_fully_addressable else replicated.addressable_data(0)

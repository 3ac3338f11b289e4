"""A model's accuracy on a split, clean and under attack."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from robustlr._tree import PyTree
from robustlr.attacks._apgd import APGD
from robustlr.attacks._losses import LOSSES, is_correct
from robustlr.attacks._precision import full_precision
from robustlr.data._dataset import Split, as_inputs
from robustlr.training._evaluate import default_batch_size, evaluate
from robustlr.training._plan import Plan
from robustlr.weights._factored import factored


class Meter:
    """Measures in float32 whatever the training precision, since rounding can hide gradients from attacks."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._infer = factored(plan.network.infer)
        self._score = jax.jit(self._score_batch, out_shardings=plan.devices.replicated)

    @full_precision
    def score(self, params: PyTree, state: PyTree, split: Split) -> tuple[np.ndarray, np.ndarray]:
        """Each example's loss, and whether it is classified correctly."""
        batches = self._plan.devices.batches(split, self._plan.config.batch_size)
        results = [np.asarray(self._score(params, state, x, y))[:, :real] for x, y, real in batches]
        losses, correct = np.concatenate(results, axis=1)
        return losses, correct > 0

    def robustness(self, params: PyTree, state: PyTree, split: Split) -> list[dict[str, Any]]:
        """The rows of the report's `robust_accuracy`, from radius 0 upwards, under the APGD stages of `quick`.

        An example that has no gradient for them to follow meets Square too. One that is broken stays broken at every
        larger radius, and is not attacked again. All radii have one batch size, and so share their compiled programs.
        """
        config, x, rows = self._plan.config, split.inputs(), []
        model = jax.random.key(np.uint32(config.seed)), self._logits, jax.tree.map(_local, (params, state))
        options = {"norm": config.norm, "bounds": self._plan.dataset.bounds, "channels_first": False, "progress": False}
        options["batch_size"] = min(default_batch_size(x), config.batch_size)
        alive, troubled = self.score(params, state, split)[1], np.zeros(len(split), bool)
        for eps in sorted({0.0, *config.eps}):
            warnings = []
            if eps and (index := np.flatnonzero(alive)).size:
                result = evaluate(*model, x[index], split.y[index], eps=eps, ensemble="quick", **options)
                alive[index] = result.robust
                if (masked := index[result.robust & result.diagnostics.zero_gradient]).size:
                    blind = evaluate(*model, x[masked], split.y[masked], eps=eps, ensemble=["square"], **options)
                    alive[masked] = blind.robust
                troubled[index] |= result.nonfinite_gradients > 0
                warnings = [dataclasses.asdict(found) for found in result.warnings if found not in result.notes]
            row = {"attack": "apgd", "norm": config.norm, "eps": eps, "accuracy": float(alive.mean())}
            row |= {"examples": len(split), "steps": APGD.steps, "nonfinite_examples": int(troubled.sum())}
            rows.append(row | {"warnings": warnings})
        return rows

    def _logits(self, model: tuple[PyTree, PyTree], x: jax.Array) -> jax.Array:
        return self._infer(*model, x)

    def _score_batch(self, params: PyTree, state: PyTree, x: jax.Array, y: jax.Array) -> jax.Array:
        logits = self._infer(params, state, as_inputs(x)).astype(jnp.float32)
        return jnp.stack([LOSSES["cross-entropy"](logits, y), is_correct(logits, y)])


def _local(replicated: jax.Array) -> jax.Array:
    """This host's copy."""
    return replicated if replicated.is_fully_addressable else replicated.addressable_data(0)

"""A model's accuracy on a split, clean and under attack."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from robustlr import attacks
from robustlr._tree import PyTree
from robustlr.attacks._losses import LOSSES, is_correct
from robustlr.data._dataset import Split, as_inputs
from robustlr.training._plan import Plan
from robustlr.weights._factored import factored

PGD_STEPS = 20


class Meter:
    """Measures in float32 whatever the training precision, since rounding can hide gradients from attacks."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._infer = factored(plan.network.infer)
        self._score = jax.jit(self._score_batch, out_shardings=plan.devices.replicated)
        self._attack = jax.jit(self._attack_batch, static_argnames="one_step", out_shardings=plan.devices.replicated)

    def score(self, params: PyTree, state: PyTree, split: Split) -> tuple[np.ndarray, np.ndarray]:
        """Each example's loss, and whether it is classified correctly."""
        batches = self._plan.devices.batches(split, self._plan.config.batch_size)
        results = [np.asarray(self._score(params, state, x, y))[:, :real] for x, y, real in batches]
        losses, correct = np.concatenate(results, axis=1)
        return losses, correct > 0

    def robustness(self, params: PyTree, state: PyTree, split: Split) -> list[dict[str, Any]]:
        """The rows of the report's `robust_accuracy`, from radius 0 upwards.

        An example counts for PGD if it withstands FGSM and PGD on both losses. One that is broken stays
        broken at every larger radius, so it is not attacked again.
        """
        config, key = self._plan.config, self._plan.key("attacks")
        troubled = np.zeros(len(split), bool)

        def survivors(alive: np.ndarray, eps: float, *, one_step: bool, margin: bool) -> np.ndarray:
            nonlocal key
            indices, kept = np.flatnonzero(alive), alive.copy()
            for x, y, real in self._plan.devices.batches(split.take(indices), config.batch_size):
                key, batch_key = jax.random.split(key)
                robust, nonfinite = jax.device_get(self._attack(batch_key, params, state, x, y, eps, margin, one_step))
                here, indices = indices[:real], indices[real:]
                kept[here] = robust[:real]
                troubled[here] |= nonfinite[:real] > 0
            return kept

        weak = strong = self.score(params, state, split)[1]
        rows = []
        for eps in sorted({0.0, *config.eps}):
            if eps:
                weak = survivors(weak, eps, one_step=True, margin=False)
                strong = survivors(strong & weak, eps, one_step=False, margin=True)
                strong = survivors(strong, eps, one_step=False, margin=False)
            for attack, steps, alive in (("fgsm", 1, weak), ("pgd", PGD_STEPS, strong)):
                row = {"attack": attack, "norm": config.norm, "eps": eps, "accuracy": float(alive.mean())}
                rows.append(row | {"examples": len(split), "steps": steps, "nonfinite_examples": int(troubled.sum())})
        return rows

    def _score_batch(self, params: PyTree, state: PyTree, x: jax.Array, y: jax.Array) -> jax.Array:
        logits = self._infer(params, state, as_inputs(x)).astype(jnp.float32)
        return jnp.stack([LOSSES["cross-entropy"](logits, y), is_correct(logits, y)])

    def _attack_batch(
        self,
        key: jax.Array,
        params: PyTree,
        state: PyTree,
        x: jax.Array,
        y: jax.Array,
        eps: float,
        margin: bool,
        one_step: bool,
    ) -> tuple[jax.Array, jax.Array]:
        def loss(logits: jax.Array, y: jax.Array) -> jax.Array:  # Chosen at run time, to compile once.
            return jnp.where(margin, LOSSES["margin"](logits, y), LOSSES["cross-entropy"](logits, y))

        problem = key, lambda params, x: self._infer(params, state, x), params, as_inputs(x), y
        options = {"norm": self._plan.config.norm, "eps": eps, "loss": loss, "bounds": self._plan.dataset.bounds}
        result = attacks.fgsm(*problem, **options) if one_step else attacks.pgd(*problem, steps=PGD_STEPS, **options)
        return result.robust, result.nonfinite_gradients

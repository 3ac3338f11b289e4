"""Sets a small model's outputs beside the dense model's, and beside the labels."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from robustlr._tree import PyTree
from robustlr.attacks import full_precision
from robustlr.data import PADDING, Split, as_inputs, in_order, scoring_batches
from robustlr.tasks import Scores, Task
from robustlr.training._compress._plan import Plan
from robustlr.weights import factored

Model = Callable[[Any], Any]

_MOST_KEPT = 2**28  # Bytes of the dense model's outputs to keep for one split.


def has_logits(task: Task) -> bool:
    return bool(task.classes) or task.generates


def divergences(student: jax.Array, teacher: jax.Array) -> jax.Array:
    """The KL divergence from the teacher's softmax, along the last axis."""
    log_p = jax.nn.log_softmax(teacher)
    return jnp.sum(jnp.exp(log_p) * (log_p - jax.nn.log_softmax(student)), -1)


def asked(task: Task, x: jax.Array) -> jax.Array:
    """A mask of the answers that a batch has: one for each example, or for each token of a language model's."""
    return x != PADDING if task.generates else jnp.ones(len(x), bool)


class Likeness:
    """Measures models on one split. The dense model runs once, unless its outputs are too large to keep."""

    def __init__(self, plan: Plan, split: Split) -> None:
        self._plan, self._split = plan, split
        self._batches = scoring_batches(split.x, min(plan.config.batch_size, len(split)))
        self._outputs = jax.jit(factored(plan.outputs))
        self._dense: dict[int, np.ndarray] = {}

    def of_params(self, params: PyTree) -> dict[str, Any]:
        return self.of(functools.partial(self._outputs, params, self._plan.network.state))[0]

    @full_precision
    def of(self, model: Model) -> tuple[dict[str, Any], dict[str, Any]]:
        """The figures of `model`, and those of the dense one that need labels.

        `divergence` is the mean KL divergence or, for outputs that are no logits, the squared error over the dense
        outputs' variance. `agreement` is the share of equal answers, and `cosine` that between features.
        """
        rows = in_order(self._batches, (self._rows(index, model) for index in range(len(self._batches))))
        own, dense, (distance, alike, answers, total, squares) = rows[:, :3], rows[:, 3:6], rows[:, 6:11].sum(0)
        task, figures = self._plan.task, dict.fromkeys(("divergence", "agreement", "cosine"))
        if has_logits(task):
            figures |= {"divergence": np.maximum(distance, 0) / answers, "agreement": alike / answers}
        else:
            spread = squares - np.sum(rows[:, 11:].sum(0) ** 2) / answers
            figures |= {"divergence": distance / (spread or 1), "cosine": alike / answers if total > answers else None}
        finite = {name: float(v) if v is not None and np.isfinite(v) else None for name, v in figures.items()}
        return self._by_labels(own) | finite, self._by_labels(dense)

    def _by_labels(self, scores: np.ndarray) -> dict[str, Any]:
        if not self._plan.dataset.has_labels:
            return {"clean_accuracy": None, "perplexity": None, "class_accuracy": [], "metrics": []}
        return self._plan.task.figures(Scores(*scores.T), self._split.y)

    def _rows(self, index: int, model: Model) -> np.ndarray:
        examples, network = self._batches[index].of(self._split), self._plan.network
        x = as_inputs(examples.x)
        dense = self._dense[index] if index in self._dense else self._outputs(network.params, network.state, x)
        if dense.nbytes * len(self._batches) <= _MOST_KEPT:
            self._dense[index] = np.asarray(dense)
        return np.asarray(_compare(self._plan.task, model(x), dense, x, examples.y), float)


@functools.partial(jax.jit, static_argnums=0)
def _compare(task: Task, own: jax.Array, dense: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    """A row for each example: both models' scores, and the sums that `Likeness.of` takes apart."""
    own, mask = own.astype(jnp.float32), asked(task, x)
    if has_logits(task):
        sums = [divergences(own, dense), own.argmax(-1) == dense.argmax(-1), mask, mask, mask]
    else:
        norms = jnp.linalg.norm(own, axis=-1) * jnp.linalg.norm(dense, axis=-1)
        cosine, width = jnp.sum(own * dense, -1) / jnp.where(norms > 0, norms, 1), mask * dense.shape[-1]
        sums = [jnp.sum((own - dense) ** 2, -1), cosine, mask, width, jnp.sum(dense**2, -1), *dense.T]
    by_example = [jnp.where(mask, each, 0).reshape(len(x), -1).sum(1) for each in sums]
    return jnp.stack([*task.score(own, y), *task.score(dense, y), *by_example], 1)

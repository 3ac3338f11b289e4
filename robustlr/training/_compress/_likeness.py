"""Sets a small model's outputs beside the dense model's, and beside the labels."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from robustlr._compile import jit
from robustlr._tree import PyTree
from robustlr.attacks import full_precision
from robustlr.data import Split, as_inputs, in_order, scoring_batches
from robustlr.tasks import Scores, Task
from robustlr.training._compress._attacks import attacked_divergences
from robustlr.training._compress._divergence import asked, divergences, has_logits
from robustlr.training._compress._plan import Plan
from robustlr.weights import factored

Model = Callable[[Any], Any]

_MOST_KEPT = 2**28  # Bytes of the dense model's outputs to keep for one split.


class _Rows(NamedTuple):
    """What each example tells of two models.

    Attributes:
        own, dense: Their `Scores`.
        distance, alike: Sums over the example's `answers`.
        outputs: The dense model's, if they are no logits.
    """

    own: Any
    dense: Any
    distance: Any
    alike: Any
    answers: Any
    outputs: Any


class Likeness:
    """Measures models on one split. The dense model runs once, unless its outputs are too large to keep."""

    def __init__(self, plan: Plan, split: Split) -> None:
        self._plan, self._split = plan, split
        self._batches = scoring_batches(split.x, min(plan.config.batch_size, len(split)))
        self._outputs = jit(factored(plan.source.outputs))
        self._attacked = jit(functools.partial(attacked_divergences, plan))
        self._dense: dict[int, np.ndarray] = {}

    def of_params(self, params: PyTree) -> dict[str, Any]:
        return self.of(functools.partial(self._outputs, params, self._plan.network.state))[0]

    def judged(self, params: PyTree) -> dict[str, Any]:
        """`of_params` and, with --eps, the `attacked_divergence` from the dense model's clean answers."""
        figures, model = self.of_params(params), (params, self._plan.network.state)
        if not self._plan.config.radius:
            return figures
        inputs = (as_inputs(batch.of(self._split).x) for batch in self._batches)
        each = [np.asarray(self._attacked(model, x, self._dense_outputs(index, x))) for index, x in enumerate(inputs)]
        mean = float(in_order(self._batches, each).mean())
        return figures | {"attacked_divergence": mean if np.isfinite(mean) else None}

    @full_precision
    def of(self, model: Model | None) -> tuple[dict[str, Any], dict[str, Any]]:
        """The figures of `model`, which is the dense one if None, and those of the dense one that need labels.

        `divergence` is the mean KL divergence or, for outputs that are no logits, the squared error over the dense
        outputs' variance. `agreement` is the share of equal answers, and `cosine` that between features.
        """
        compared = [self._compared(index, model) for index in range(len(self._batches))]
        rows = jax.tree.map(lambda *parts: in_order(self._batches, parts).astype(float), *compared)
        distance, alike, answers = rows.distance.sum(), rows.alike.sum(), rows.answers.sum()
        figures = dict.fromkeys(("divergence", "agreement", "cosine"))
        if rows.outputs is None:
            figures |= {"divergence": np.maximum(distance, 0) / answers, "agreement": alike / answers}
        else:
            figures["divergence"] = distance / (answers * rows.outputs.var(0).sum() or 1)
            figures["cosine"] = alike / answers if rows.outputs.shape[1] > 1 else None
        finite = {name: float(v) if v is not None and np.isfinite(v) else None for name, v in figures.items()}
        return self._by_labels(rows.own) | finite, self._by_labels(rows.dense)

    def _by_labels(self, scores: np.ndarray) -> dict[str, Any]:
        if not self._plan.dataset.has_labels:
            return {"clean_accuracy": None, "perplexity": None, "class_accuracy": [], "metrics": []}
        return self._plan.task.figures(Scores(*scores.T), self._split.y)

    def _compared(self, index: int, model: Model | None) -> _Rows:
        examples = self._batches[index].of(self._split)
        x = as_inputs(examples.x)
        dense = self._dense_outputs(index, x)
        return jax.device_get(_compare(self._plan.task, dense if model is None else model(x), dense, x, examples.y))

    def _dense_outputs(self, index: int, x: np.ndarray) -> Any:
        network = self._plan.network
        dense = self._dense[index] if index in self._dense else self._outputs(network.params, network.state, x)
        if dense.nbytes * len(self._batches) <= _MOST_KEPT:
            self._dense[index] = np.asarray(dense)
        return dense


@functools.partial(jit, static_argnums=0)
def _compare(task: Task, own: jax.Array, dense: jax.Array, x: jax.Array, y: jax.Array) -> _Rows:
    own, mask, outputs = own.astype(jnp.float32), asked(task, x), None
    if has_logits(task):
        distance, alike = divergences(own, dense), own.argmax(-1) == dense.argmax(-1)
    else:
        norms, outputs = jnp.linalg.norm(own, axis=-1) * jnp.linalg.norm(dense, axis=-1), dense
        distance, alike = jnp.sum((own - dense) ** 2, -1), jnp.sum(own * dense, -1) / jnp.where(norms > 0, norms, 1)
    distance, alike, answers = (jnp.where(mask, each, 0).reshape(len(x), -1).sum(1) for each in (distance, alike, mask))
    return _Rows(task.score(own, y).T, task.score(dense, y).T, distance, alike, answers, outputs)

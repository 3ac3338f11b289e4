"""Detects the two failures of single-step training: catastrophic overfitting, and collapse to a constant answer."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from robustlr._tree import PyTree
from robustlr.attacks import LOSSES, ApplyFn, AttackResult, Bounds, apgd, correct_share, fgsm, full_precision, pgd, pose
from robustlr.regularizers import elle, gradalign

_DROP = 0.2  # A model has overfitted if its APGD accuracy falls this far below the best so far.
_GAP, _BROKEN = 0.3, 0.1  # It has also overfitted if that accuracy is under _BROKEN, and _GAP below FGSM's.
# It has collapsed if one class gets this share of its answers, and it beats that constant by no more than _NO_BETTER.
_EVERYWHERE, _NO_BETTER = 0.98, 0.01


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Checkup:
    """Means over a batch, so the checkups of equal batches can be averaged with `jax.tree.map`.

    Attributes:
        clean: The accuracy.
        fgsm: The accuracy after FGSM. It is a diagnostic, not robustness: catastrophic overfitting leaves it high.
        pgd: The share that withstands that step, 20 of PGD and `steps` of Auto-PGD, all on the cross-entropy.
        linearity_error: ELLE's E. It jumps when training overfits, but a constant model has none either.
        alignment: The cosine between input gradients at each example and at a random point near it.
        answers: Each class's share of the model's clean answers, `[classes]`.
        labels: Each class's share of the labels.
    """

    clean: jax.Array
    fgsm: jax.Array
    pgd: jax.Array
    linearity_error: jax.Array
    alignment: jax.Array
    answers: jax.Array
    labels: jax.Array

    def verdict(self, best: float = 0.0) -> str:
        """`"collapsed"`, `"overfitted"` or `"healthy"`, given the best APGD accuracy before. Not under `jit`.

        A model has collapsed if it gives one class almost everywhere, and is no better than that constant. It has
        overfitted catastrophically if APGD accuracy is 0.2 below `best`, or is under 0.1 and 0.3 below FGSM's.
        """
        favourite = int(self.answers.argmax())
        constant = self.labels[favourite]
        if self.answers[favourite] >= _EVERYWHERE and constant < 1 and self.clean <= constant + _NO_BETTER:
            return "collapsed"
        if self.pgd < best - _DROP or (self.pgd < _BROKEN and self.fgsm > self.pgd + _GAP):
            return "overfitted"
        return "healthy"


@full_precision
def checkup(
    key: jax.Array,
    apply_fn: ApplyFn,
    params: PyTree,
    x: jax.Array,
    y: jax.Array,
    *,
    norm: str,
    eps: float | jax.Array,
    steps: int = 100,
    bounds: Bounds = (0.0, 1.0),
    stochastic: bool = False,
) -> Checkup:
    """Measures a model on held-out examples, to catch catastrophic overfitting or a collapse during training.

    The arguments are those of `attacks.apgd`, with the model in inference mode. The result's `pgd` is for choosing a
    checkpoint; it is an upper bound, so quote AutoAttack's accuracy instead. For a `stochastic` model the accuracies
    are expected ones, `pgd` is that of the strongest attack, and the curvature is that of one draw.

    Examples:
        >>> model = lambda w, x: x @ w
        >>> key, w, x, y = jax.random.key(0), jnp.eye(2), jnp.array([[0.8, 0.2], [0.55, 0.45]]), jnp.array([0, 0])
        >>> result = robustlr.objectives.checkup(key, model, w, x, y, norm="linf", eps=0.1)
        >>> float(result.clean), float(result.pgd), result.verdict()
        (1.0, 0.5, 'healthy')
    """
    keys = jax.random.split(key, 3)
    problem = pose(key, apply_fn, params, x, y, norm, eps, bounds, stochastic)
    x, y = problem.threat.x, problem.y

    def withstands(attack: Callable[..., AttackResult], **options: Any) -> jax.Array:
        options |= {"norm": norm, "eps": eps, "bounds": bounds, "stochastic": stochastic}
        result = attack(keys[0], apply_fn, params, x, y, **options)
        return result.robust if result.share is None else result.share

    one_step = withstands(fgsm)
    # Auto-PGD's long first steps can jump over the narrow ridges that an overfitted model has.
    results = jnp.stack([one_step, withstands(pgd), withstands(apgd, steps=steps)])
    # A random model's shares are noisy, so a minimum for each example would be biased low. Take the best attack's mean.
    robust = results.mean(1).min() if stochastic else results.all(0).mean()
    logits = problem.answers(x) if stochastic else problem.logits[None]

    def loss_fn(u: jax.Array, y: jax.Array) -> jax.Array:
        if stochastic:  # Every point gets the same noise, which would otherwise count as curvature.
            return LOSSES["cross-entropy"](jax.vmap(lambda point: problem.apply(point[None], key)[0])(u), y)
        return LOSSES["cross-entropy"](problem.model(u, key), y)

    return Checkup(
        clean=jnp.mean(correct_share(logits, y)),
        fgsm=jnp.mean(one_step),
        pgd=robust,
        linearity_error=elle(keys[1], loss_fn, x, y, eps=eps, norm=norm),
        alignment=1 - gradalign(keys[2], loss_fn, x, y, eps=eps, norm=norm),
        answers=jax.nn.one_hot(logits.argmax(-1), problem.classes).mean((0, 1)),
        labels=jax.nn.one_hot(y, problem.classes).mean(0),
    )

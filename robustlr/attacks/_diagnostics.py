"""Signs that a model, or the way it is called, would make attacks look weaker than they are."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from robustlr._tree import PyTree
from robustlr.attacks._losses import is_correct, negative_margin, without
from robustlr.attacks._precision import full_precision
from robustlr.attacks._problem import ApplyFn, Problem, pose
from robustlr.attacks._random_models import example_keys
from robustlr.attacks._threat import Bounds, choose, features

_SAME_LOGITS = 1e-4  # Two logits count as equal within this share of their size plus that of the largest logit.
_SUM_SLACK = 1e-2  # How far from 1 probabilities in bfloat16 may sum.


@dataclasses.dataclass(frozen=True)
class Finding:
    """A reason to doubt a figure: a `name` for programs, and a `message` that says what to do."""

    name: str
    message: str


_MESSAGES = {
    "outside_bounds": (
        "{count} inputs lie outside the bounds, so their bounds were widened or dropped. If they are normalised "
        "or pixels from 0 to 255, scale them to [0, 1] and normalise inside the model, or pass their true bounds."
    ),
    "radius_covers_box": (
        "The radius covers every valid input. It is in the units of the data: for 8 grey levels, give 8/255."
    ),
    "nonfinite_logits": "{count} clean inputs get NaN or infinite logits, which count as wrong. Check the weights.",
    "random": (
        "The model is random: its logits change with the key. If that is dropout, switch it off. If it is a defence, "
        "the figure is its expected accuracy, and the ensemble 'rand' is the usual one to quote."
    ),
    "batch_dependent": (
        "An example's logits depend on the rest of its batch, as with BatchNorm left in training mode. The figure "
        "means nothing until the model is put in inference mode."
    ),
    "probabilities": (
        "The model returns probabilities, not logits, and a softmax flattens the gradients. Remove the softmax."
    ),
    "zero_gradient": (
        "The gradient is exactly zero for {count} examples, so gradient attacks cannot move: the gradient is masked. "
        "If the model rounds or thresholds its input, give that step a straight-through gradient and evaluate again."
    ),
    "saturated": (
        "The logits of {count} examples are so large that the cross-entropy has no gradient. Distrust figures from "
        "FGSM, PGD or APGD-CE alone; the margin and DLR losses, FAB and Square do not depend on that scale."
    ),
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Diagnostics:
    """For each check, the examples that showed the sign. `warnings` puts them in words.

    Attributes:
        outside_bounds: The input is outside the bounds, which traced inputs cannot be refused for.
        radius_covers_box: The ball holds every valid input.
        nonfinite_logits: A clean logit is NaN or infinite.
        random: The logits change with a stochastic model's key.
        batch_dependent: The logits change with the other examples. Every second example is tried.
        probabilities: The outputs lie in [0, 1] and sum to 1. It is a warning only if all do.
        zero_gradient: The margin of a correct example has no gradient at a random point at the radius.
        saturated: The softmax gives a correct example's wrong classes exactly no probability.
    """

    outside_bounds: jax.Array
    radius_covers_box: jax.Array
    nonfinite_logits: jax.Array
    random: jax.Array
    batch_dependent: jax.Array
    probabilities: jax.Array
    zero_gradient: jax.Array
    saturated: jax.Array

    @property
    def warnings(self) -> tuple[Finding, ...]:
        """The checks that failed. Read it outside `jit`."""
        masks = {name: np.asarray(getattr(self, name)) for name in _MESSAGES}
        return tuple(
            Finding(name, _MESSAGES[name].format(count=f"{mask.sum():,} of {mask.size:,}"))
            for name, mask in masks.items()
            if (mask.all() if name == "probabilities" else mask.any())
        )


@full_precision
def diagnose(
    key: jax.Array,
    apply_fn: ApplyFn,
    params: PyTree,
    x: jax.Array,
    y: jax.Array,
    *,
    norm: str,
    eps: float | jax.Array,
    bounds: Bounds = (0.0, 1.0),
    stochastic: bool = False,
) -> Diagnostics:
    """Checks, in a few passes, for masked gradients and for common mistakes in how the model is called.

    The arguments are those of `pgd`.

    Examples:
        >>> model = lambda w, x: jax.nn.softmax(x @ w)
        >>> key, w, x, y = jax.random.key(0), jnp.eye(2), jnp.array([[0.8, 0.2]]), jnp.array([0])
        >>> [found.name for found in robustlr.attacks.diagnose(key, model, w, x, y, norm="linf", eps=0.1).warnings]
        ['probabilities']
    """
    problem = pose(key, apply_fn, params, x, y, norm, eps, bounds, stochastic)
    return examine(key, problem, problem.index)


def examine(key: jax.Array, problem: Problem, index: jax.Array) -> Diagnostics:
    keys = example_keys(key, index)
    problem = problem.redrawn(keys)
    threat, logits, y = problem.threat, problem.logits, problem.y
    correct = is_correct(logits, y)
    start = threat.sample_sphere(keys)
    probe = problem.probe(lambda logits: negative_margin(logits, y), start, keys)
    random = jnp.zeros_like(correct)
    if problem.stochastic:
        redrawn = problem.answers(threat.x)
        random = _differ(redrawn[:1], redrawn).any(0)
    return Diagnostics(
        outside_bounds=threat.outside,
        radius_covers_box=threat.covers_box(),
        nonfinite_logits=~jnp.isfinite(logits).all(-1),
        random=random,
        batch_dependent=_depends_on_batch(key, problem),
        probabilities=(jnp.abs(logits - 0.5) < 0.5 + 1e-5).all(-1) & (jnp.abs(logits.sum(-1) - 1) < _SUM_SLACK),
        zero_gradient=correct & (probe.gradient == 0).all(features(start)) & (probe.nonfinite == 0),
        saturated=correct & (without(jax.nn.softmax(logits), y).max(-1) < jnp.finfo(logits.dtype).tiny),
    )


def _depends_on_batch(key: jax.Array, problem: Problem) -> jax.Array:
    """Runs one program on the batch, and on the batch with every second example changed."""
    x = problem.threat.x
    batch = x if len(x) > 1 else jnp.concatenate([x, x])
    kept = jnp.arange(len(batch)) % 2 == 0
    changed = choose(kept, batch, (batch + jnp.max(batch, features(batch), keepdims=True)) / 2)
    before, after = jax.lax.map(lambda batch: problem.apply(batch, key), jnp.stack([batch, changed]))
    return (kept & _differ(before, after))[: len(x)]


def _differ(first: jax.Array, second: jax.Array) -> jax.Array:
    size = jnp.abs(first) + jnp.abs(first.max(-1, keepdims=True))
    return jnp.any(jnp.abs(first - second) > _SAME_LOGITS * size, -1)

"""The attacks of the RobustDLRT paper, for reproducing its tables. They are weak: none is evidence of robustness.

The paper works on standardised images, (x - mean) / std. Here the model standardises its own inputs, and `std`
converts: given it, `eps` is in the paper's units, and a channel moves by at most `eps * std`.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from robustlr._checks import check_choice, check_integer, check_number
from robustlr._tree import PyTree
from robustlr.attacks._losses import LOSSES, is_correct
from robustlr.attacks._precision import full_precision
from robustlr.attacks._problem import ApplyFn, AttackResult, Objective, Problem, constant, for_loops, pose
from robustlr.attacks._random_models import folded
from robustlr.attacks._threat import Bounds, by_largest, each
from robustlr.attacks._threat import features as feature_axes


@full_precision
def max_normalized_fgsm(
    key: jax.Array,
    apply_fn: ApplyFn,
    params: PyTree,
    x: jax.Array,
    y: jax.Array,
    *,
    norm: str = "linf",
    eps: float | jax.Array,
    std: Any = 1.0,
    quantize: bool = False,
    bounds: Bounds = (0.0, 1.0),
    keep: str = "misclassified",
    stochastic: bool = False,
) -> AttackResult:
    """The step eps g / max|g| along the cross-entropy's gradient, which the paper calls "l2-FGSM".

    Only the largest entry moves by the whole radius, so it is far weaker than `fgsm`.

    The arguments that are not listed here are those of `pgd`.

    Args:
        norm: Only `"linf"`, the norm in which the step is bounded.
        std: A number or one for each channel. `eps` is in these standard deviations.
        quantize: Whether to round each point to multiples of 1/255, as the paper does. That may pass the radius
            by half a level.

    Examples:
        >>> model = lambda w, x: x @ w
        >>> key, w, x, y = jax.random.key(0), jnp.diag(jnp.array([2.0, 1.0])), jnp.array([[0.8, 0.2]]), jnp.array([0])
        >>> print(np.array(robustlr.attacks.max_normalized_fgsm(key, model, w, x, y, eps=0.1).adversarial).round(2))
        [[0.7  0.25]]

    References:
        Schotthöfer, Yang and Schnake, "Dynamical Low-Rank Compression of Neural Networks with Robustness under
        Adversarial Attacks", NeurIPS 2025.
    """
    problem = pose(key, apply_fn, params, x, y, _max_norm(norm), eps, bounds, stochastic)

    def objective(u: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = problem.model(u, key)
        return LOSSES["cross-entropy"](logits, problem.y), logits

    return _ascend(key, problem, objective, 1, problem.threat.eps, std, quantize, keep)


@full_precision
def jitter(
    key: jax.Array,
    apply_fn: ApplyFn,
    params: PyTree,
    x: jax.Array,
    y: jax.Array,
    *,
    norm: str = "linf",
    eps: float | jax.Array,
    steps: int = 5,
    scale: float | jax.Array = 10.0,
    noise: float | jax.Array = 0.1,
    std: Any = 1.0,
    quantize: bool = False,
    bounds: Bounds = (0.0, 1.0),
    keep: str = "misclassified",
    stochastic: bool = False,
) -> AttackResult:
    """The Jitter attack as the RobustDLRT authors' code runs it: max-normalised steps of length `eps`.

    For the logits z, the loss is the mean square of softmax(scale z / max|z|) + noise n - onehot(y), with fresh
    Gaussian n. Once a point is misclassified, the loss is divided by its distance from `x`. The arguments that are not
    listed here are those of `max_normalized_fgsm`.

    Args:
        steps: The number of steps.
        scale: The size of the largest logit after rescaling.
        noise: The standard deviation of the noise on the probabilities.

    Examples:
        >>> model = lambda w, x: x @ w
        >>> key, w, x, y = jax.random.key(0), jnp.eye(2), jnp.array([[0.8, 0.2]]), jnp.array([0])
        >>> robustlr.attacks.jitter(key, model, w, x, y, eps=0.1).robust.tolist()  # The boundary is 0.3 away.
        [True]

    References:
        Schwinn et al., "Exploring Misclassifications of Robust Neural Networks to Enhance Adversarial Attacks", 2021.
    """
    check_number("scale", scale, positive=True)
    check_number("noise", noise)
    problem = pose(key, apply_fn, params, x, y, _max_norm(norm), eps, bounds, stochastic)
    threat, truth = problem.threat, jax.nn.one_hot(problem.y, problem.classes)

    def objective(u: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = problem.model(u, key)
        if stochastic:  # Each example has a key.
            jittered = noise * jax.vmap(lambda key: jax.random.normal(key, logits.shape[1:]))(folded(key, 0))
        else:
            jittered = noise * jax.random.normal(jax.random.fold_in(key, 0), logits.shape)
        loss = jnp.mean(jnp.square(jax.nn.softmax(scale * by_largest(logits)) + jittered - truth), -1)
        distance = threat.length((u - threat.x) / jnp.asarray(std))
        return loss / jnp.where(~is_correct(logits, problem.y) & (distance > 0), distance, 1), logits

    return _ascend(key, problem, objective, steps, threat.eps, std, quantize, keep)


@full_precision
def mixup(
    key: jax.Array,
    apply_fn: ApplyFn,
    params: PyTree,
    x: jax.Array,
    y: jax.Array,
    *,
    norm: str = "linf",
    eps: float | jax.Array,
    steps: int = 5,
    scales: int = 1,
    features: ApplyFn | None = None,
    virtual: jax.Array | None = None,
    mean: Any = 0.0,
    std: Any = 1.0,
    quantize: bool = False,
    bounds: Bounds = (0.0, 1.0),
    keep: str = "misclassified",
    stochastic: bool = False,
) -> AttackResult:
    """The Mixup attack as the RobustDLRT authors' code runs it: steps of one `std`, with momentum.

    It ascends the sum over k < `scales` of 0.001 CE(u / 2^k) + mean(F(virtual) F(u / 2^k)), where u is the
    standardised input. The other arguments are those of `max_normalized_fgsm`.

    Args:
        features: F, called like `apply_fn`. By default the logits; the paper takes VGG's last pooled map.
        virtual: One input, such as the mean of training images from different classes. By default the centre of
            the bounds, or `mean` if there are none.
        mean: What standardising subtracts.

    Examples:
        >>> model = lambda w, x: x @ w
        >>> key, w, x, y = jax.random.key(0), jnp.eye(2), jnp.array([[0.8, 0.2]]), jnp.array([0])
        >>> result = robustlr.attacks.mixup(key, model, w, x, y, eps=0.1)
        >>> round(float(jnp.abs(result.adversarial - x).max()), 3)
        0.1

    References:
        Schotthöfer, Yang and Schnake, "Dynamical Low-Rank Compression of Neural Networks with Robustness under
        Adversarial Attacks", NeurIPS 2025. The paper sums over five scales and blends in the clean image; its code does
        neither. The default `virtual` is ours.
    """
    check_integer("scales", scales)
    problem = pose(key, apply_fn, params, x, y, _max_norm(norm), eps, bounds, stochastic)
    x, mean, params = problem.threat.x, jnp.asarray(mean), constant(params)
    extract = problem.model
    if features is not None:
        apply = for_loops(lambda u, key: features(params, u, key) if stochastic else features(params, u))
        extract = dataclasses.replace(problem, apply=apply).model
    if virtual is None:
        virtual = mean if bounds is None else (jnp.asarray(bounds[0]) + jnp.asarray(bounds[1])) / 2
    elif jnp.shape(virtual) != x.shape[1:]:
        raise ValueError(f"virtual must be one input of shape {x.shape[1:]}, got shape {jnp.shape(virtual)}.")
    aim = extract(constant(jnp.zeros_like(x) + virtual), key)

    def objective(u: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        points = [u, *(mean + (u - mean) / 2**k for k in range(1, scales))]
        logits = [problem.model(point, key) for point in points]
        maps = logits if features is None else [extract(point, key) for point in points]
        losses = [1e-3 * LOSSES["cross-entropy"](z, problem.y) for z in logits]
        return sum((*losses, *(jnp.mean(aim * f, feature_axes(f)) for f in maps)), problem.filled(0)), logits[0]

    return _ascend(key, problem, objective, steps, 1.0, std, quantize, keep, momentum=True)


def _ascend(
    key: jax.Array,
    problem: Problem,
    objective: Objective,
    steps: int,
    step_size: Any,
    std: Any,
    quantize: bool,
    keep: str,
    momentum: bool = False,
) -> AttackResult:
    """Max-normalised steps from `x`, taken in standardised units."""
    check_integer("steps", steps)
    check_choice("keep", keep, ("misclassified", "last"))
    std = jnp.asarray(std, problem.threat.x.dtype)
    threat = dataclasses.replace(problem.threat, eps=problem.threat.eps * std)
    problem = problem.redrawn(problem.keys)

    def step(carry: tuple[jax.Array, jax.Array, AttackResult], key: jax.Array) -> tuple[Any, None]:
        u, heading, result = carry
        _, logits, gradient, nonfinite = problem.differentiate(objective, u, key)
        result = problem.note(result, u, logits, keep)
        direction = by_largest(gradient * std)
        if momentum:
            direction = heading + direction / each(jnp.maximum(jnp.abs(direction).sum(feature_axes(u)), 1), u)
        u = threat.project(u + step_size * std * by_largest(direction))
        u = jnp.round(255 * u) / 255 if quantize else u
        result = dataclasses.replace(result, nonfinite_gradients=result.nonfinite_gradients + nonfinite)
        return (u, direction, result), None

    keys = jax.random.split(key, steps + 1)
    (u, _, result), _ = jax.lax.scan(step, (threat.x, jnp.zeros_like(threat.x), problem.unattacked()), keys[1:])
    return jax.lax.stop_gradient(problem.concluded(keys[0], problem.note(result, u, problem.answers(u), keep)))


def _max_norm(norm: str) -> str:
    if norm != "linf":
        raise ValueError(f"norm must be 'linf', in which this attack is bounded whatever its name; got {norm!r}.")
    return norm

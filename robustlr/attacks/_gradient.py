"""Attacks that follow the input gradient: FGSM and PGD."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from robustlr._checks import check_choice, check_integer, check_number
from robustlr._tree import PyTree
from robustlr.attacks._losses import LOSSES, Loss
from robustlr.attacks._precision import full_precision
from robustlr.attacks._problem import ApplyFn, AttackResult, pose
from robustlr.attacks._random_models import SEARCH_DRAWS
from robustlr.attacks._threat import Bounds, Threat


@full_precision
def pgd(
    key: jax.Array,
    apply_fn: ApplyFn,
    params: PyTree,
    x: jax.Array,
    y: jax.Array,
    *,
    norm: str,
    eps: float | jax.Array,
    steps: int = 20,
    step_size: float | jax.Array | None = None,
    restarts: int = 1,
    random_start: bool | str = True,
    loss: str | Loss = "cross-entropy",
    bounds: Bounds = (0.0, 1.0),
    keep: str = "misclassified",
    stochastic: bool = False,
    draws: int = SEARCH_DRAWS,
) -> AttackResult:
    """Projected gradient ascent on each example's loss: u <- project(u + step_size d).

    d is the sign of the loss's input gradient for `"linf"`, and its unit vector for `"l2"`. The projection keeps u
    within `eps` of `x` and inside the bounds. A step costs one forward and one backward pass.

    Args:
        key: A random key.
        apply_fn: `apply_fn(params, x)` gives logits `[batch, classes]`, in inference mode.
        params: Passed to `apply_fn` as they are.
        x: Inputs `[batch, ...]`, in the units of the data.
        y: Integer labels `[batch]`.
        norm: `"linf"` or `"l2"`.
        eps: The radius, in the units of `x`. It may be traced.
        steps: Steps in each run.
        step_size: By default 2.5 eps / steps.
        restarts: Independent runs.
        random_start: Whether a run starts at a uniform point of the ball, or at `x`. In many dimensions nearly all
            such points lie near the surface; `"uniform-radius"` draws the distance from `x` uniformly instead.
        loss: `"cross-entropy"`, `"margin"` or `"dlr"` (which the scale of the logits cannot blunt), or a function
            of `(logits, y)` that gives one value per example.
        bounds: The lowest and highest valid input, as numbers or per-channel arrays; None for no limits.
            Inputs outside them are refused. Traced ones cannot be: the limits grow to hold them, and an example
            that overshoots by over a quarter of the range has none.
        keep: `"misclassified"` returns the first wrongly classified point of each example (`x` itself if
            that is wrong), and otherwise the last. `"last"` always returns the last, for training.
        stochastic: Whether the model is random. It is then called as `apply_fn(params, x, key)`, on one example
            at a time under `vmap`, and `"misclassified"` keeps the point that is most often wrong.
        draws: How many of a stochastic model's gradients each step averages.

    Examples:
        This model answers with the larger of two inputs, so its boundary is 0.3 from the first example and 0.05 from
        the second:

        >>> model = lambda w, x: x @ w
        >>> key, w, x, y = jax.random.key(0), jnp.eye(2), jnp.array([[0.8, 0.2], [0.55, 0.45]]), jnp.array([0, 0])
        >>> robustlr.attacks.pgd(key, model, w, x, y, norm="linf", eps=0.1).robust.tolist()
        [True, False]

    References:
        Madry et al., "Towards Deep Learning Models Resistant to Adversarial Attacks", 2018.
    """
    check_integer("steps", steps)
    check_integer("restarts", restarts)
    check_integer("draws", draws)
    check_choice("keep", keep, ("misclassified", "last"))
    if isinstance(random_start, str):
        check_choice("random_start, if not a bool,", random_start, ("uniform-radius",))
    if not callable(loss):
        check_choice("loss", loss, LOSSES)
    loss_fn = loss if callable(loss) else LOSSES[loss]
    keys = jax.random.split(key, restarts + 1)
    problem = pose(keys[0], apply_fn, params, x, y, norm, eps, bounds, stochastic).flattened()
    problem, threat = problem.redrawn(problem.keys, draws), problem.threat
    if step_size is None:
        step_size = 2.5 * eps / steps
    check_number("step_size", step_size)

    def step(carry: tuple[jax.Array, AttackResult], key: jax.Array) -> tuple[Any, None]:
        u, result = carry
        probe = problem.probe(lambda logits: loss_fn(logits, problem.y), u, key)
        result = dataclasses.replace(result, nonfinite_gradients=result.nonfinite_gradients + probe.nonfinite)
        moved = threat.project(u + step_size * threat.steepest(probe.gradient))
        return (moved, problem.note(result, u, probe.logits, keep)), None

    def run(result: AttackResult, key: jax.Array) -> tuple[AttackResult, None]:
        keys = jax.random.split(key, steps + 2)
        (u, result), _ = jax.lax.scan(step, (_start(keys[0], threat, random_start), result), keys[2:])
        return problem.note(result, u, problem.answers(u), keep), None

    result, _ = jax.lax.stop_gradient(jax.lax.scan(run, problem.unattacked(), keys[1:]))
    result = problem.concluded(key, result)
    return dataclasses.replace(result, adversarial=result.adversarial.reshape(jnp.shape(x)))


def _start(key: jax.Array, threat: Threat, random_start: bool | str) -> jax.Array:
    if not isinstance(random_start, str):
        return threat.sample(key) if random_start else threat.x
    keys = jax.random.split(key, len(threat.x) + 1)
    return threat.sample_sphere(keys[1:], jax.random.uniform(keys[0], (len(threat.x), 1), threat.x.dtype))


def fgsm(
    key: jax.Array,
    apply_fn: ApplyFn,
    params: PyTree,
    x: jax.Array,
    y: jax.Array,
    *,
    norm: str,
    eps: float | jax.Array,
    loss: str | Loss = "cross-entropy",
    bounds: Bounds = (0.0, 1.0),
    keep: str = "misclassified",
    stochastic: bool = False,
    draws: int = SEARCH_DRAWS,
) -> AttackResult:
    """The fast gradient sign method: one step to x + eps sign(g), or to x + eps g / |g| for `"l2"`.

    g is the loss's input gradient. It is a weak attack: never quote it alone as a model's robustness. The arguments are
    those of `pgd`, and only a stochastic model uses the key.

    Examples:
        >>> model = lambda w, x: x @ w
        >>> key, w, x, y = jax.random.key(0), jnp.eye(2), jnp.array([[0.8, 0.2]]), jnp.array([0])
        >>> print(np.array(robustlr.attacks.fgsm(key, model, w, x, y, norm="linf", eps=0.1).adversarial).round(2))
        [[0.7 0.3]]

    References:
        Goodfellow, Shlens and Szegedy, "Explaining and Harnessing Adversarial Examples", 2015.
    """
    options: dict[str, Any] = {"loss": loss, "bounds": bounds, "keep": keep, "stochastic": stochastic, "draws": draws}
    return pgd(key, apply_fn, params, x, y, norm=norm, eps=eps, steps=1, step_size=eps, random_start=False, **options)

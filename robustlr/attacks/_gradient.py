"""Attacks that follow the input gradient: FGSM and PGD."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from robustlr._checks import check_choice, check_integer, check_number
from robustlr._linalg import widen
from robustlr._tree import PyTree
from robustlr.attacks._losses import LOSSES, Loss, check_labels, is_correct
from robustlr.attacks._threat import Bounds, Threat
from robustlr.weights._factored import factored


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttackResult:
    """What an attack found.

    Attributes:
        adversarial: The attacked inputs, within the radius and the bounds. No gradient flows through them.
        robust: For each example, whether the clean input and every point tried were classified correctly.
            Its mean is an upper bound on the true robust accuracy.
        nonfinite_gradients: For each example, how many gradient entries were NaN or infinite and were taken
            as zero. If any were, the attack was weaker than it looks.
    """

    adversarial: jax.Array
    robust: jax.Array
    nonfinite_gradients: jax.Array


def pgd(
    key: jax.Array,
    apply_fn: Callable[..., jax.Array],
    params: PyTree,
    x: jax.Array,
    y: jax.Array,
    *,
    norm: str,
    eps: float | jax.Array,
    steps: int = 20,
    step_size: float | jax.Array | None = None,
    restarts: int = 1,
    random_start: bool = True,
    loss: str | Loss = "cross-entropy",
    bounds: Bounds = (0.0, 1.0),
    keep: str = "misclassified",
    stochastic: bool = False,
) -> AttackResult:
    """Projected gradient ascent on each example's loss. A step costs one forward and one backward pass.

    Args:
        key: A random key.
        apply_fn: `apply_fn(params, x)` gives logits `[batch, classes]`, in inference mode.
        params: Passed to `apply_fn` as they are.
        x, y: Inputs `[batch, ...]` in the units of the data, and integer labels `[batch]`.
        norm: `"linf"` or `"l2"`.
        eps: The radius, in the units of `x`. It may be traced.
        steps: Steps in each run.
        step_size: By default 2.5 eps / steps.
        restarts: Independent runs.
        random_start: Whether a run starts at a uniform point of the ball, or at `x`.
        loss: `"cross-entropy"`, `"margin"` (which the scale of the logits cannot blunt), or a function of
            `(logits, y)` that gives one value per example.
        bounds: The lowest and highest valid input, as numbers or per-channel arrays; None for no limits.
        keep: `"misclassified"` returns the first wrongly classified point of each example (`x` itself if
            that is wrong), and otherwise the last. `"last"` always returns the last, for training.
        stochastic: Whether the model is random. It is then called as `apply_fn(params, x, key)`.
    """
    check_integer("steps", steps)
    check_integer("restarts", restarts)
    check_choice("keep", keep, ("misclassified", "last"))
    if not callable(loss):
        check_choice("loss", loss, LOSSES)
    loss_fn = loss if callable(loss) else LOSSES[loss]
    threat, y = _threat(x, norm, eps, bounds), jnp.asarray(y)
    if step_size is None:
        step_size = 2.5 * eps / steps
    check_number("step_size", step_size)
    params = jax.tree.map(lambda p: jax.lax.stop_gradient(p) if isinstance(p, jax.core.Tracer) else p, params)

    def call(_: None, u: jax.Array, key: jax.Array) -> jax.Array:
        logits = apply_fn(params, u, key) if stochastic else apply_fn(params, u)
        if not hasattr(logits, "shape"):
            raise TypeError(f"apply_fn must return only the logits, got a {type(logits).__name__}.")
        return widen(logits)

    # XLA's own CPU convolutions are many times slower inside a loop.
    model = factored(call, convolutions="patches")

    def total_loss(u: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = model(None, u, key)
        return loss_fn(logits, y.astype(jnp.int32)).sum(), logits

    def note(result: AttackResult, u: jax.Array, logits: jax.Array) -> AttackResult:
        replace = result.robust | (keep == "last")
        adversarial = jnp.where(replace.reshape(-1, *[1] * (u.ndim - 1)), u, result.adversarial)
        return dataclasses.replace(result, adversarial=adversarial, robust=result.robust & is_correct(logits, y))

    def step(carry: tuple[jax.Array, AttackResult], key: jax.Array) -> tuple[Any, None]:
        u, result = carry
        gradient, logits = jax.grad(total_loss, has_aux=True)(u, key)
        finite = jnp.isfinite(gradient)
        count = result.nonfinite_gradients + jnp.sum(~finite, axis=range(1, u.ndim), dtype=jnp.int32)
        result = dataclasses.replace(note(result, u, logits), nonfinite_gradients=count)
        return (threat.project(u + step_size * threat.steepest(jnp.where(finite, gradient, 0))), result), None

    def run(result: AttackResult, key: jax.Array) -> tuple[AttackResult, None]:
        keys = jax.random.split(key, steps + 2)
        start = threat.sample(keys[0]) if random_start else threat.x
        (u, result), _ = jax.lax.scan(step, (start, result), keys[2:])
        return note(result, u, model(None, u, keys[1])), None

    keys = jax.random.split(key, restarts + 1)
    logits = model(None, threat.x, keys[0])
    check_labels(y, logits.shape, len(threat.x))
    clean = AttackResult(threat.x, is_correct(logits, y), jnp.zeros_like(y, jnp.int32))
    return jax.lax.stop_gradient(jax.lax.scan(run, clean, keys[1:])[0])


def fgsm(
    key: jax.Array,
    apply_fn: Callable[..., jax.Array],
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
) -> AttackResult:
    """One step of length `eps` from `x`, along the gradient's sign (`"linf"`) or direction (`"l2"`).

    It is a weak attack: never quote it alone as a model's robustness. The arguments are those of `pgd`, and
    only a stochastic model uses the key.
    """
    options: dict[str, Any] = {"loss": loss, "bounds": bounds, "keep": keep, "stochastic": stochastic}
    return pgd(key, apply_fn, params, x, y, norm=norm, eps=eps, steps=1, step_size=eps, random_start=False, **options)


def _threat(x: jax.Array, norm: str, eps: Any, bounds: Bounds) -> Threat:
    if not jnp.issubdtype(jnp.result_type(x), jnp.floating) or jnp.ndim(x) < 2 or not jnp.size(x):
        raise ValueError(
            f"x must be a non-empty batch of floats, got {jnp.result_type(x)} of shape {jnp.shape(x)}. "
            "Divide integer pixels by 255."
        )
    x = widen(x)
    return Threat(jax.lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x, norm, eps, bounds)

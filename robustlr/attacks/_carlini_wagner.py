"""The L2 attack of Carlini and Wagner (IEEE S&P 2017)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from robustlr._checks import check_integer, check_number
from robustlr._tree import PyTree
from robustlr.attacks._losses import check_labels, negative_margin
from robustlr.attacks._precision import full_precision
from robustlr.attacks._problem import ApplyFn, AttackResult, finite_part, pose
from robustlr.attacks._search import BARELY, Best, Outcome, closest_result
from robustlr.attacks._threat import Bounds, Threat, features

_LARGEST_WEIGHT = 1e10
_CHECKS = 10  # Progress is checked this often in a round. An example stops at the first check that finds none.


class _Round(NamedTuple):
    step: Any
    offset: jax.Array
    optimizer_state: optax.OptState
    last_objective: jax.Array
    succeeded: jax.Array
    best: Best
    nonfinite: jax.Array


@full_precision
def carlini_wagner(
    key: jax.Array,
    apply_fn: ApplyFn,
    params: PyTree,
    x: jax.Array,
    y: jax.Array,
    *,
    norm: str = "l2",
    eps: float | jax.Array,
    steps: int = 10_000,
    rounds: int = 9,
    first_weight: float | jax.Array = 1e-3,
    confidence: float | jax.Array = 0.0,
    target: jax.Array | None = None,
    optimizer: optax.GradientTransformation | None = None,
    bounds: Bounds = (0.0, 1.0),
    stochastic: bool = False,
) -> AttackResult:
    """Minimises |u - x|^2 + c max(0, margin(u) + confidence), and searches for each example's least c that works.

    The result's `distance` is that of the nearest success, whatever `eps` is. `adversarial` holds that point
    where it lies within `eps`, and `x` elsewhere.

    The margin is the true logit minus the largest other one. The arguments that are not listed here are those of `pgd`.

    Args:
        norm: Only `"l2"`. What papers call CW in Linf is `pgd(loss="margin")`.
        steps: The most gradient steps in a round.
        rounds: Values of c to try: tenfold larger until one succeeds, and then by bisection.
        first_weight: The first c.
        confidence: The lead, in logits, that a wrong class must have.
        target: A wrong class for each example. Only reaching it then counts as a success.
        optimizer: Applied to each example on its own. By default Adam at a rate of 0.01.

    Examples:
        >>> model = lambda w, x: x @ w
        >>> key, w, x, y = jax.random.key(0), jnp.eye(2), jnp.array([[0.8, 0.2]]), jnp.array([0])
        >>> result = robustlr.attacks.carlini_wagner(key, model, w, x, y, eps=0.1, steps=500)
        >>> print(np.array(result.distance).round(2))  # The boundary is 0.3 sqrt(2) away.
        [0.42]

    References:
        Carlini and Wagner, "Towards Evaluating the Robustness of Neural Networks", IEEE S&P 2017. We follow the
        authors' code.
    """
    if norm != "l2":
        raise ValueError(f"norm must be 'l2' for carlini_wagner, got {norm!r}. In Linf, use pgd(loss='margin').")
    check_integer("steps", steps)
    check_integer("rounds", rounds)
    check_number("first_weight", first_weight, positive=True)
    check_number("confidence", confidence)
    posed = pose(key, apply_fn, params, x, y, norm, eps, bounds, stochastic)
    posed = posed.redrawn(posed.keys)
    problem = posed.averaged()
    if target is not None:
        check_labels(target := jnp.asarray(target), len(problem.y), problem.classes, "target")
    threat, transform = problem.threat, optax.adam(1e-2) if optimizer is None else optimizer
    active, point_at, zeros = problem.unattacked().robust, _into_box(threat), jnp.zeros_like(threat.x)
    origin = point_at(zeros)

    def objective(offset: jax.Array, weight: jax.Array) -> tuple[jax.Array, Any]:
        u = point_at(offset)
        logits = problem.answers(u)
        gap = confidence + (-negative_margin(logits, problem.y) if target is None else negative_margin(logits, target))
        values = jnp.sum(jnp.square(u - origin), features(u)) + weight * jnp.maximum(gap, 0)
        success = (problem.clearness(logits) > BARELY) & ~(gap > 0)
        return values.sum(), (values.astype(u.dtype), u, success)

    def descend(state: _Round, weight: jax.Array) -> _Round:
        gradient, (values, u, success) = jax.grad(objective, has_aux=True)(state.offset, weight)
        gradient, nonfinite = finite_part(gradient)
        updates, optimizer_state = jax.vmap(transform.update)(gradient, state.optimizer_state, state.offset)
        best, going = state.best.offer(u, jnp.where(success, -threat.length(u - threat.x), -jnp.inf)), ~state.best.done
        check = state.step % max(steps // _CHECKS, 1) == 0
        return _Round(
            step=state.step + 1,
            offset=state.offset + updates,
            optimizer_state=optimizer_state,
            last_objective=jnp.where(check, values, state.last_objective),
            succeeded=state.succeeded | (success & going),
            best=best._replace(done=best.done | (check & (values > 0.9999 * state.last_objective))),
            nonfinite=state.nonfinite + jnp.where(going, nonfinite, 0),
        )

    def search(number: Any, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        weight, lower, upper, best, nonfinite = carry
        weight = jnp.where((rounds >= 10) & (number == rounds - 1), upper, weight)
        start = _Round(
            0, zeros, jax.vmap(transform.init)(zeros), problem.filled(jnp.inf), active & False, best, nonfinite
        )
        end = jax.lax.while_loop(
            lambda state: (state.step < steps) & ~state.best.done.all(),
            lambda state: descend(state, weight),
            start,
        )
        upper = jnp.where(end.succeeded, jnp.minimum(upper, weight), upper)
        lower = jnp.where(end.succeeded, lower, jnp.maximum(lower, weight))
        weight = jnp.where(upper < _LARGEST_WEIGHT / 10, (lower + upper) / 2, 10 * weight)
        return weight, lower, upper, end.best._replace(done=~active), end.nonfinite

    weights = problem.filled(0) + first_weight, problem.filled(0), problem.filled(_LARGEST_WEIGHT)
    start = *weights, Best.none(problem, active), jnp.zeros_like(problem.y)
    *_, best, nonfinite = jax.lax.fori_loop(0, rounds, search, start)
    return posed.concluded(key, closest_result(posed, Outcome(best.point, best.score, nonfinite)))


def _into_box(threat: Threat) -> Callable[[jax.Array], jax.Array]:
    """Maps any offset to a valid input, and 0 to about `x`: through tanh where both bounds are finite."""
    bounded = jnp.isfinite(threat.high - threat.low) & (threat.high > threat.low)
    centre = jnp.where(bounded, (threat.high + threat.low) / 2, threat.x)
    half = jnp.where(bounded, (threat.high - threat.low) / 2, 1)
    origin = jnp.arctanh(0.999999 * jnp.clip((threat.x - centre) / half, -1, 1))
    return lambda offset: threat.clip(centre + half * jnp.where(bounded, jnp.tanh(origin + offset), offset))

"""The Fast Adaptive Boundary attack (Croce and Hein, ICML 2020): projections on the linearised boundary."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from robustlr._checks import check_integer
from robustlr._tree import PyTree
from robustlr.attacks._losses import logit_of, targeted_margin
from robustlr.attacks._precision import full_precision
from robustlr.attacks._problem import ApplyFn, AttackResult, Probe, Problem, finite_part, pose
from robustlr.attacks._search import BARELY, Best, Outcome, best_of_runs, closest_result, noise_key
from robustlr.attacks._threat import Bounds, Threat, choose, each, features

_MOST_BIAS = 0.1  # The largest weight of the projection from x, beside that from the current point.
_OVERSHOOT = 1.05
_PULL_BACK = 0.9


@full_precision
def fab(
    key: jax.Array,
    apply_fn: ApplyFn,
    params: PyTree,
    x: jax.Array,
    y: jax.Array,
    *,
    norm: str,
    eps: float | jax.Array,
    targets: int | None = 9,
    steps: int = 100,
    restarts: int = 1,
    bounds: Bounds = (0.0, 1.0),
    stochastic: bool = False,
) -> AttackResult:
    """The Fast Adaptive Boundary attack, which looks for each example's nearest misclassified point.

    Each step linearises the decision boundary and moves just past it, which costs a gradient and a forward pass. The
    result's `distance` is an upper bound on the robust radius, whatever `eps` is. `adversarial` holds the nearest point
    where it lies within `eps`, and `x` elsewhere. The arguments that are not listed here are those of `pgd`.

    Args:
        targets: Aim at each of this many likeliest wrong classes in turn. With None every step takes the
            nearest boundary, at the cost of one gradient for each class.
        steps: Steps in each run.
        restarts: Runs for each target. The first starts at `x`, and the others at a distance of `eps / 2`.

    Examples:
        >>> model = lambda w, x: x @ w
        >>> key, w, x, y = jax.random.key(0), jnp.eye(2), jnp.array([[0.8, 0.2], [0.55, 0.45]]), jnp.array([0, 0])
        >>> print(np.array(robustlr.attacks.fab(key, model, w, x, y, norm="linf", eps=0.1).distance).round(2))
        [0.3  0.05]

    References:
        Croce and Hein, "Minimally distorted Adversarial Examples with a Fast Adaptive Boundary Attack", ICML 2020. We
        follow the code of AutoAttack.
    """
    search = FAB(targets, steps, restarts, by_distance=True)
    problem = pose(key, apply_fn, params, x, y, norm, eps, bounds, stochastic)
    problem = problem.redrawn(problem.keys)
    steady = problem.averaged()
    outcome = best_of_runs(key, steady, search, steady.unattacked().robust)
    return problem.concluded(key, closest_result(problem, outcome))


class _State(NamedTuple):
    step: Any
    u: jax.Array
    best: Best
    nonfinite: jax.Array


@dataclasses.dataclass(frozen=True)
class FAB:
    """A `Search`. With `by_distance` it gives the nearest wrong point, at any distance, and never stops early."""

    targets: int | None = 9
    steps: int = 100
    restarts: int = 1
    by_distance: bool = False
    chained = False

    def __post_init__(self) -> None:
        check_integer("steps", self.steps)
        check_integer("restarts", self.restarts)
        if self.targets is not None:
            check_integer("targets", self.targets)

    @property
    def name(self) -> str:
        return "fab-t" if self.targets else "fab"

    def runs(self, classes: int) -> int:
        return self.restarts * min(self.targets or 1, classes - 1)

    def passes(self, classes: int) -> int:
        return self.steps * (3 if self.targets else classes + 1)

    def __call__(
        self, problem: Problem, keys: jax.Array, run: jax.Array, start: jax.Array, active: jax.Array
    ) -> Outcome:
        if problem.stochastic:  # Find the boundary of the mean logits, and go the whole radius in its direction.
            steady = problem.redrawn(noise_key(problem, keys, -1)).averaged()
            outcome = dataclasses.replace(self, by_distance=True)(steady, keys, run, start, active)
            return outcome._replace(point=problem.threat.stretch(outcome.point))
        problem = problem.flattened()
        threat, x = problem.threat, problem.threat.x
        target = problem.target(run // self.restarts) if self.targets else None

        def advance(state: _State) -> _State:
            u = state.u
            if target is None:
                gap, _, normal, nonfinite = _nearest_boundary(problem, u)
            else:
                gap, _, normal, nonfinite = problem.probe(lambda z: targeted_margin(z, problem.y, target), u, None)
            from_u = step_to_plane(threat, u, normal, gap)
            from_x = step_to_plane(threat, x, normal, gap + jnp.sum(normal * (x - u), features(x)))
            near, far = (jnp.maximum(threat.length(step), 1e-8) for step in (from_u, from_x))
            bias = each(jnp.minimum(near / (near + far), _MOST_BIAS), x)
            u = threat.clip((1 - bias) * (u + _OVERSHOOT * from_u) + bias * (x + _OVERSHOOT * from_x))

            clearness, distance = problem.clearness(problem.answers(u)), threat.length(u - x)
            if self.by_distance:
                best = state.best.offer(u, jnp.where(clearness > BARELY, -distance, -jnp.inf))
            else:
                best = state.best.offer_wrong(problem, u, jnp.where(distance <= threat.eps, clearness, -jnp.inf))
            u = choose(clearness >= 0, x + _PULL_BACK * (u - x), u)
            return _State(state.step + 1, u, best, state.nonfinite + jnp.where(state.best.done, 0, nonfinite))

        u = x if self.restarts == 1 else choose(run % self.restarts > 0, threat.sample_sphere(keys, 0.5), x)
        state = jax.lax.while_loop(
            lambda state: (state.step < self.steps) & ~state.best.done.all(),
            advance,
            _State(0, u, Best.none(problem, active), jnp.zeros_like(problem.y)),
        )
        return Outcome(state.best.point.reshape(start.shape), state.best.score, state.nonfinite)


def step_to_plane(threat: Threat, point: jax.Array, normal: jax.Array, gap: jax.Array) -> jax.Array:
    """The shortest step d with `<normal, d> = -gap` that stays in the box, or the box's nearest approach to it.

    Coordinate i moves by min(t speed_i, room_i), with speed 1 in Linf and |normal_i| in L2. The gap that this
    closes is concave and piecewise linear in t, so Newton's method from t = 0 ends at the exact root in a few
    passes, with no sort.
    """
    axes, largest = features(point), jnp.max(jnp.abs(normal), features(point))
    largest = jnp.where(largest > 0, largest, 1)
    heading = -each(jnp.sign(gap), point) * jnp.sign(normal)
    weight, gap = jnp.abs(normal) / each(largest, point), jnp.abs(gap) / largest
    room = jnp.where(heading > 0, threat.high - point, point - threat.low)
    speed = weight if threat.norm == "l2" else jnp.sign(weight)

    def newton(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        stopped = each(carry[1], point) * speed >= room
        closed = jnp.sum(jnp.where(stopped, weight * room, 0), axes)
        root = (gap - closed) / jnp.sum(jnp.where(stopped, 0, weight * speed), axes)
        return carry[1], jnp.where(jnp.isfinite(root), jnp.maximum(carry[1], root), carry[1])

    zeros = jnp.zeros_like(gap)
    _, time = jax.lax.while_loop(lambda carry: jnp.any(carry[1] > carry[0]), newton, (zeros - 1, zeros))
    return jnp.nan_to_num(heading) * jnp.minimum(each(time, point) * speed, room)


def _nearest_boundary(problem: Problem, u: jax.Array) -> Probe:
    """The targeted margin and its gradient, for the class whose linearised boundary is nearest to each example."""
    logits, pull_back = jax.vjp(problem.answers, u)
    truth = jax.nn.one_hot(problem.y, problem.classes, dtype=logits.dtype)

    def consider(offset: Any, carry: tuple[Best, jax.Array, jax.Array]) -> tuple[Best, jax.Array, jax.Array]:
        nearest, nearest_gap, count = carry
        other = (problem.y + offset) % problem.classes
        normal, nonfinite = finite_part(*pull_back(jax.nn.one_hot(other, problem.classes, dtype=logits.dtype) - truth))
        gap = (logit_of(logits, other) - logit_of(logits, problem.y)).astype(u.dtype)
        dual_norm = jnp.sum(normal * problem.threat.steepest(normal), features(u))
        score = -jnp.abs(gap) / dual_norm
        return nearest.offer(normal, score), jnp.where(score > nearest.score, gap, nearest_gap), count + nonfinite

    nothing = Best(jnp.zeros_like(u), problem.filled(-jnp.inf), jnp.zeros_like(problem.y, bool))
    start = nothing, problem.filled(0), jnp.zeros_like(problem.y)
    nearest, gap, nonfinite = jax.lax.fori_loop(1, problem.classes, consider, start)
    return Probe(gap, logits, nearest.point, nonfinite)

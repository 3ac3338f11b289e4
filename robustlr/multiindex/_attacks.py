"""The worst squared error within a ball around each input.

The error is not concave in the input. Its maximum lies where the prediction is highest or lowest, so an attack has to
look on both sides.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from robustlr._checks import Scalar, check_choice, check_integer, check_number, is_concrete
from robustlr._linalg import precise
from robustlr.attacks import full_precision
from robustlr.multiindex._arrays import check_widths, examples, leading_direction, unit_rows
from robustlr.multiindex._network import TwoLayer

Predictor = Callable[[jax.Array], jax.Array]

ATTACKS = "strong", "exact", "sign"
NORMS = "l2", "linf"
_SIGN_STEP = 0.1
_FIRST_STEP, _LAST_STEP = 1.5, 0.1  # The strong attack's step sizes, in radii.
_PARALLEL = 1e-5  # The share of a row that may lie off the common direction.
_RANDOM_DIRECTIONS = 2  # For a predictor whose features are unknown.
_BLOCK = 512  # Examples that are attacked at once.


@full_precision
def worst_case(
    key: jax.Array,
    predictor: Predictor,
    x: jax.Array,
    y: jax.Array,
    *,
    eps: Scalar,
    norm: str = "l2",
    attack: str = "strong",
    steps: int = 20,
) -> jax.Array:
    """For each row of `x`, the point within `eps` of it with the largest squared error that the attack finds.

    Args:
        key: A random key. The strong attack on a `TwoLayer` and the exact one draw nothing.
        predictor: A `TwoLayer`, or any function from `[examples, d]` to `[examples]` that treats rows separately.
        x: The inputs, `[examples, d]`. They have no bounds.
        y: The targets, `[examples]`.
        eps: The radius.
        norm: `"l2"` or `"linf"`.
        attack: `"strong"` runs PGD with normalised gradients twice, raising and lowering the prediction, each from
            three starts: x, and the ends of the ball along the features' top singular vector (for other predictors,
            that of their gradients, and two random directions). `"exact"` is the true maximum, for a `TwoLayer`
            whose rows are all parallel; under `jit` other rows give NaN in place of an error. `"sign"` is the
            authors' L2 attack, with steps of 0.1 times the gradient's sign. It is much weaker, and serves to
            reproduce their table.
        steps: The steps of each search.

    Returns:
        Points in the shape of `x`.

    Examples:
        >>> network = robustlr.multiindex.TwoLayer(W=jnp.array([[1.0, 0.0]]), b=jnp.zeros(1), a=jnp.ones(1))
        >>> x, y = jnp.array([[2.0, 0.0]]), jnp.array([1.0])
        >>> points = robustlr.multiindex.worst_case(jax.random.key(0), network, x, y, eps=0.5)
        >>> round(float(points[0, 0]), 3)  # The prediction was too high already.
        2.5
    """
    x, y = examples(x, y)
    check_attack(predictor, x, eps=eps, norm=norm, attack=attack, steps=steps)
    return x + perturbation(key, predictor, x, y, eps=eps, norm=norm, attack=attack, steps=steps)


@full_precision
def adversarial_risk(
    key: jax.Array,
    predictor: Predictor,
    x: jax.Array,
    y: jax.Array,
    *,
    eps: Scalar,
    norm: str = "l2",
    attack: str = "strong",
    steps: int = 20,
) -> jax.Array:
    """The adversarial risk: the mean over examples of the largest (f(x + delta) - y)^2 with |delta| <= eps.

    The arguments are those of `worst_case`, which looks for delta. Unless the attack is exact, the true risk may be
    higher.

    Examples:
        >>> network = robustlr.multiindex.TwoLayer(W=jnp.array([[1.0, 0.0]]), b=jnp.zeros(1), a=jnp.ones(1))
        >>> x, y = jnp.array([[2.0, 0.0]]), jnp.array([1.0])
        >>> round(float(robustlr.multiindex.adversarial_risk(jax.random.key(0), network, x, y, eps=0.5)), 3)
        2.25

    References:
        Mousavi-Hosseini, Javanmard and Erdogdu, "Robust Feature Learning for Multi-Index Models in High Dimensions",
        ICLR 2025.
    """
    x, y = examples(x, y)
    points = worst_case(key, predictor, x, y, eps=eps, norm=norm, attack=attack, steps=steps)
    return jnp.mean((predictor(points) - y) ** 2)


@full_precision
def risk_bound(network: TwoLayer, x: jax.Array, y: jax.Array, *, eps: Scalar, norm: str = "l2") -> jax.Array:
    """An upper bound on the adversarial risk: the mean of (|f(x) - y| + eps sum |a_j| ||w_j||)^2, in the dual norm.

    The bound is our own. `x`, `y`, `eps` and `norm` are as in `worst_case`.

    Examples:
        >>> network = robustlr.multiindex.TwoLayer(W=jnp.array([[1.0, 0.0]]), b=jnp.zeros(1), a=jnp.ones(1))
        >>> x, y = jnp.array([[2.0, 0.0]]), jnp.array([1.0])
        >>> float(robustlr.multiindex.risk_bound(network, x, y, eps=0.5))  # (1 + 0.5)^2
        2.25
    """
    if not isinstance(network, TwoLayer):
        raise TypeError(f"network must be a TwoLayer, as the bound reads its weights; got {type(network).__name__}.")
    x, y = examples(x, y)
    check_number("eps", eps)
    check_choice("norm", norm, NORMS)
    slope = jnp.abs(network.a) @ jnp.linalg.norm(network.W, 2 if norm == "l2" else 1, axis=-1)
    return jnp.mean((jnp.abs(network(x) - y) + eps * slope) ** 2)


def check_attack(predictor: Predictor, x: jax.Array, *, eps: Scalar, norm: str, attack: str, steps: int) -> None:
    check_number("eps", eps)
    check_choice("norm", norm, NORMS)
    check_choice("attack", attack, ATTACKS)
    check_integer("steps", steps)
    if attack == "sign" and norm != "l2":
        raise ValueError(f"The sign attack is for norm='l2', got {norm!r}. Use attack='strong'.")
    if isinstance(predictor, TwoLayer):
        check_widths("x", x, "the network's features", predictor.W)
    elif attack == "exact":
        raise TypeError(f"The exact attack needs a TwoLayer, got {type(predictor).__name__}. Use attack='strong'.")
    elif (shape := jax.eval_shape(lambda x: predictor(x), x).shape) != x.shape[:1]:
        raise ValueError(f"predictor must map x of shape {x.shape} to the shape {x.shape[:1]}, got {shape}.")
    if isinstance(predictor, TwoLayer) and attack == "exact":
        parallel = _are_parallel(predictor.W, leading_direction(predictor.W))
        if is_concrete(parallel) and not parallel:
            raise ValueError("The exact attack needs features that are all parallel. Use attack='strong' for others.")


def perturbation(
    key: jax.Array, predictor: Predictor, x: jax.Array, y: jax.Array, *, eps: Scalar, norm: str, attack: str, steps: int
) -> jax.Array:
    """`worst_case` minus x, without checks. No gradient flows through it."""
    if isinstance(predictor, TwoLayer):
        predictor = jax.lax.stop_gradient(predictor)
    x, y, radius = jax.lax.stop_gradient((x, y, jnp.asarray(eps, x.dtype)))
    search = _compiled if isinstance(predictor, TwoLayer) else _search
    return jax.lax.stop_gradient(search(key, predictor, x, y, radius, norm, attack, steps))


def _search(
    key: jax.Array, predictor: Predictor, x: jax.Array, y: jax.Array, eps: jax.Array, norm: str, attack: str, steps: int
) -> jax.Array:
    if attack == "sign":
        return _sign(key, predictor, x, y, eps, steps)
    if not isinstance(predictor, TwoLayer):
        lead = leading_direction(_value_and_gradients(predictor, x)[1])
        others = jax.random.normal(key, (_RANDOM_DIRECTIONS, x.shape[1]), x.dtype)
        return _strong(predictor, jnp.vstack([lead, others]), x, y, eps, norm, steps)
    if attack == "exact":
        return _exact(predictor, x, y, eps, norm)
    if norm == "linf" or x.shape[1] <= len(predictor.W):
        return _strong(predictor, leading_direction(predictor.W), x, y, eps, norm, steps)
    # Only the span of the features matters, so the search costs the same in any dimension.
    span, rows = jnp.linalg.qr(predictor.W.T)
    narrow = dataclasses.replace(predictor, W=rows.T)
    delta = _strong(narrow, leading_direction(narrow.W), x @ span, y, eps, norm, steps) @ span.T
    return _project(delta, eps, norm)


_compiled = jax.jit(_search, static_argnums=(5, 6, 7))


def _strong(
    predictor: Predictor, leads: jax.Array, x: jax.Array, y: jax.Array, eps: jax.Array, norm: str, steps: int
) -> jax.Array:
    ends = eps * _steepest(jnp.atleast_2d(leads), norm)
    starts = jnp.vstack([jnp.zeros_like(ends[0]), ends, -ends] * 2)
    sides = jnp.repeat(jnp.array([1, -1], x.dtype), len(starts) // 2)[:, None]
    sizes = eps * jnp.geomspace(_FIRST_STEP, _LAST_STEP, steps, dtype=x.dtype)

    def one(x: jax.Array, y: jax.Array) -> jax.Array:
        def better(best: tuple[jax.Array, ...], value: jax.Array, delta: jax.Array) -> tuple[jax.Array, ...]:
            error = jnp.abs(value - y)
            return jnp.fmax(error, best[0]), jnp.where((error > best[0])[:, None], delta, best[1])

        def step(carry: tuple[jax.Array, tuple[jax.Array, ...]], size: jax.Array) -> tuple:
            delta, best = carry
            value, gradient = _value_and_gradients(predictor, x + delta)
            moved = _project(delta + size * sides * _steepest(gradient, norm), eps, norm)
            return (moved, better(best, value, delta)), None

        first = starts + jnp.zeros_like(x)
        (delta, best), _ = jax.lax.scan(step, (first, (jnp.full_like(first[:, 0], -1), first)), sizes)
        errors, deltas = better(best, predictor(x + delta), delta)
        return deltas[jnp.argmax(errors)]

    return jax.vmap(one)(x, y) if len(x) <= _BLOCK else jax.lax.map(lambda pair: one(*pair), (x, y), batch_size=_BLOCK)


@precise
def _exact(network: TwoLayer, x: jax.Array, y: jax.Array, eps: jax.Array, norm: str) -> jax.Array:
    """f is piecewise linear in t = <u, x>, so its extremes on an interval are at the ends or at kinks."""
    u = leading_direction(network.W)
    slopes, t, direction = network.W @ u, (x @ u)[:, None], _steepest(u, norm)
    line = dataclasses.replace(network, W=slopes[:, None])
    gain = jnp.where(direction @ u > 0, direction @ u, 1)
    ends, kinks = t + eps * gain * jnp.array([-1, 1], x.dtype), -network.b / jnp.where(slopes == 0, 1, slopes)

    inside = (ends[:, :1] <= kinks) & (kinks <= ends[:, 1:])
    at_kinks = jnp.where(inside, jnp.abs(line(kinks[:, None]) - y[:, None]), -1)
    errors = jnp.concatenate([jnp.abs(line(ends[..., None]) - y[:, None]), at_kinks], -1)
    places = jnp.concatenate([ends, jnp.broadcast_to(kinks, inside.shape)], -1)
    shift = jnp.take_along_axis(places, errors.argmax(-1, keepdims=True), -1) - t
    return jnp.where(_are_parallel(network.W, u), jnp.clip(shift / gain, -eps, eps) * direction, jnp.nan)


def _sign(key: jax.Array, predictor: Predictor, x: jax.Array, y: jax.Array, eps: jax.Array, steps: int) -> jax.Array:
    def step(_: int, delta: jax.Array) -> jax.Array:
        value, gradient = _value_and_gradients(predictor, x + delta)
        return _project(delta + _SIGN_STEP * jnp.sign((value - y)[:, None] * gradient), eps, "l2")

    start = eps / (10 * x.shape[1] ** 0.5) * jax.random.normal(key, x.shape, x.dtype)
    return jax.lax.fori_loop(0, steps, step, start + jnp.zeros_like(x))


def _value_and_gradients(predictor: Predictor, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    value, pull_back = jax.vjp(lambda x: predictor(x), x)
    return value, pull_back(jnp.ones_like(value))[0]


def _steepest(gradient: jax.Array, norm: str) -> jax.Array:
    """The vector of norm 1 with the largest product with each row."""
    return unit_rows(gradient) if norm == "l2" else jnp.sign(gradient)


def _project(delta: jax.Array, eps: jax.Array, norm: str) -> jax.Array:
    if norm == "linf":
        return jnp.clip(delta, -eps, eps)
    length = jnp.linalg.norm(delta, axis=-1, keepdims=True)
    return delta * jnp.where(length > eps, eps / length, 1)


@precise
def _are_parallel(rows: jax.Array, u: jax.Array) -> jax.Array:
    length = functools.partial(jnp.linalg.norm, axis=-1)
    return jnp.all(length(rows - jnp.outer(rows @ u, u)) <= _PARALLEL * length(rows))

"""Penalties on how far a loss is from linear in its input. They share one signature, and return a batch mean."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from robustlr._checks import Scalar, check_choice, check_integer, check_number
from robustlr._linalg import widen
from robustlr.attacks import NORMS, Bounds, Threat, check_bounds, each, features

LossFn = Callable[..., jax.Array]


def elle(
    key: jax.Array,
    loss_fn: LossFn,
    x: jax.Array,
    *args: Any,
    eps: Scalar,
    norm: str = "linf",
    bounds: Bounds = None,
    triplets: int = 1,
    huber: bool = False,
) -> jax.Array:
    """ELLE's local linearity error E, the mean square of r = L(c) - (1 - t) L(a) - t L(b).

    For each example, a and b are uniform points within `eps` of it, t is uniform in [0, 1], and c = (1 - t) a + t b. It
    costs one forward pass of three times the batch, and needs no gradient of a gradient.

    Args:
        key: A random key.
        loss_fn: `loss_fn(x, *args)` gives one loss for each example. It is called once, so that all points share
            their batch statistics. It must draw no noise: dropout's would count as curvature.
        x: The clean inputs `[batch, ...]`.
        *args: Pytrees of arrays `[batch, ...]`, such as labels. They are repeated to match the points.
        eps: The radius, in the units of `x`. It may be traced.
        norm: `"linf"`, as in the paper, or `"l2"`.
        bounds: Limits to clip a and b to, as the authors do on ImageNet. By default there are none.
        triplets: How many triplets each example gets.
        huber: Whether to take Huber's loss of r in place of its square, as the authors do on ImageNet.

    Returns:
        A scalar, in float32 or wider.

    Examples:
        >>> key, x = jax.random.key(0), jnp.zeros((4, 2))
        >>> round(float(robustlr.regularizers.elle(key, lambda x: x.sum(1), x, eps=1.0)), 6)  # A linear loss.
        0.0
        >>> bool(robustlr.regularizers.elle(key, lambda x: (x**2).sum(1), x, eps=1.0) > 1e-6)
        True

    References:
        Abad Rocamora, Liu, Chrysos, Olmos and Cevher, "Efficient local linearity regularization to overcome
        catastrophic overfitting", ICLR 2024. We follow the authors' code.
    """
    check_integer("triplets", triplets)
    x = _checked(x, args, norm, eps, bounds)
    threat = Threat.around(_repeat(x, triplets), norm, eps, bounds)
    keys = jax.random.split(key, 3)
    a, b = threat.sample(keys[0]), threat.sample(keys[1])
    t = jax.random.uniform(keys[2], (len(a),), a.dtype)
    # An example's points stay side by side, and so on its device.
    points = jnp.stack([a, b, a + each(t, a) * (b - a)], axis=1).reshape(-1, *x.shape[1:])
    repeated = jax.tree.map(lambda leaf: _repeat(leaf, 3 * triplets), args)
    at_a, at_b, at_c = per_example(loss_fn, points, *repeated).reshape(-1, 3).T
    residual = (at_c - at_a) - t * (at_b - at_a)
    return jnp.mean(optax.huber_loss(residual) if huber else jnp.square(residual))


def gradalign(
    key: jax.Array, loss_fn: LossFn, x: jax.Array, *args: Any, eps: Scalar, norm: str = "linf", bounds: Bounds = None
) -> jax.Array:
    """GradAlign: the mean of 1 - cos(g(x), g(a)), for the loss's input gradient g and a random point a near x.

    Only g(a) is differentiated. An example whose gradient vanishes adds nothing. The arguments are those of `elle`, but
    `loss_fn` is called twice, on batches like `x`.

    Examples:
        >>> loss = lambda x: jnp.exp(x.sum(1))  # It is curved, but its gradient never turns.
        >>> round(float(robustlr.regularizers.gradalign(jax.random.key(0), loss, jnp.zeros((4, 2)), eps=1.0)), 6)
        0.0

    References:
        Andriushchenko and Flammarion, "Understanding and Improving Fast Adversarial Training", 2020. We follow the
        version in ELLE's code.
    """
    x = _checked(x, args, norm, eps, bounds)
    here = jax.lax.stop_gradient(_input_gradient(loss_fn, x, args)[0])
    there, _ = _input_gradient(loss_fn, Threat.around(x, norm, eps, bounds).sample(key), args)
    (here, moves_here), (there, moves_there) = _direction(here), _direction(there)
    # Half the squared distance between unit vectors is 1 - cos, without its cancellation.
    return jnp.mean(jnp.where(moves_here & moves_there, _dot(here - there, here - there) / 2, 0))


def llr(
    key: jax.Array, loss_fn: LossFn, x: jax.Array, *args: Any, eps: Scalar, norm: str = "linf", bounds: Bounds = None
) -> jax.Array:
    """The local linearity regulariser: the mean of (L(b) - L(a) - <b - a, g(a)>)^2, for random a and b near x.

    g is each example's own input gradient. The arguments are those of `elle`, but `loss_fn` is called twice.

    Examples:
        >>> loss = lambda x: x.sum(1)
        >>> round(float(robustlr.regularizers.llr(jax.random.key(0), loss, jnp.zeros((4, 2)), eps=1.0)), 6)
        0.0

    References:
        Qin et al., "Adversarial Robustness through Local Linearization", 2019. The random points are from ELLE's code,
        whose g is smaller by a factor of the batch size, so its weights do not carry over.
    """
    x = _checked(x, args, norm, eps, bounds)
    a, b = map(Threat.around(x, norm, eps, bounds).sample, jax.random.split(key))
    gradient, at_a = _input_gradient(loss_fn, a, args)
    return jnp.mean(jnp.square(per_example(loss_fn, b, *args) - at_a - _dot(b - a, gradient)))


def cure(
    key: jax.Array,
    loss_fn: LossFn,
    x: jax.Array,
    *args: Any,
    eps: Scalar,
    norm: str = "linf",
    bounds: Bounds = None,
    adversarial: jax.Array | None = None,
) -> jax.Array:
    """CURE, the curvature regulariser: the mean of |g(adversarial) - g(x)|^2.

    g is each example's own input gradient, and only g(adversarial) is differentiated. The arguments that are not listed
    here are those of `elle`, but `loss_fn` is called twice and the key is not used.

    Args:
        adversarial: Points in the shape of `x`. By default those of FGSM.

    Examples:
        >>> loss = lambda x: (x**2).sum(1) / 2  # Its gradient is x, which moves by eps in both entries.
        >>> float(robustlr.regularizers.cure(jax.random.key(0), loss, jnp.ones((4, 2)), eps=0.5))
        0.5

    References:
        Moosavi-Dezfooli et al., "Robustness via curvature regularization, and vice versa", 2019. The form is from
        ELLE's code, whose g is smaller by a factor of the batch size.
    """
    x = _checked(x, args, norm, eps, bounds)
    here = jax.lax.stop_gradient(_input_gradient(loss_fn, x, args)[0])
    if adversarial is None:
        threat = Threat.around(x, norm, eps, bounds)
        adversarial = threat.clip(x + eps * threat.steepest(here))
    elif jnp.shape(adversarial) != x.shape:
        raise ValueError(f"adversarial must have the shape of x, {x.shape}; got {jnp.shape(adversarial)}.")
    change = _input_gradient(loss_fn, jax.lax.stop_gradient(widen(adversarial)), args)[0] - here
    return jnp.mean(_dot(change, change))


def per_example(loss_fn: LossFn, x: jax.Array, *args: Any) -> jax.Array:
    """The checked losses, in float32 or wider."""
    losses = loss_fn(x, *args)
    if (shape := getattr(losses, "shape", None)) != (len(x),):
        got = f"a {type(losses).__name__}" if shape is None else f"shape {shape}"
        remedy = "Leave out the mean over the batch" if shape == () else "Sum over every axis but the first"
        raise ValueError(f"The loss must give one value for each example, shape {(len(x),)}; got {got}. {remedy}.")
    return widen(losses)


def _checked(x: Any, args: Any, norm: str, eps: Scalar, bounds: Bounds) -> jax.Array:
    if not jnp.issubdtype(jnp.result_type(x), jnp.floating) or not jnp.ndim(x) or not jnp.size(x):
        raise ValueError(f"x must be a non-empty batch of floats, got {jnp.result_type(x)} of shape {jnp.shape(x)}.")
    for shape in map(jnp.shape, jax.tree.leaves(args)):
        if shape[:1] != (len(x),):
            raise ValueError(
                f"Each of args must have a row for each of the {len(x)} examples, got shape {shape}. "
                "Let loss_fn close over parameters and other shared values."
            )
    check_choice("norm", norm, NORMS)
    check_number("eps", eps)
    check_bounds(x, bounds)
    return widen(x)


def _repeat(rows: jax.Array, times: int) -> jax.Array:
    return jnp.stack([rows] * times, axis=1).reshape(len(rows) * times, *rows.shape[1:])


def _input_gradient(loss_fn: LossFn, x: jax.Array, args: Any) -> tuple[jax.Array, jax.Array]:
    """Each example's gradient, and its loss."""
    losses, pull_back = jax.vjp(lambda x: per_example(loss_fn, x, *args), x)
    return pull_back(jnp.ones_like(losses))[0], losses


def _dot(u: jax.Array, v: jax.Array) -> jax.Array:
    return jnp.sum(u * v, features(u))


def _direction(gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Unit vectors, and which examples have one. Below the threshold, the derivative of the scaling overflows."""
    largest = jax.lax.stop_gradient(jnp.max(jnp.abs(gradient), features(gradient)))
    moves = largest > 1e-20
    scaled = gradient / each(jnp.where(moves, largest, 1), gradient)
    return scaled * each(jax.lax.rsqrt(jnp.where(moves, _dot(scaled, scaled), 1)), scaled), moves

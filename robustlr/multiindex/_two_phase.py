"""The paper's Algorithm 1, in our form, for any regression data."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from robustlr._checks import check_choice, check_number, is_concrete
from robustlr._linalg import precise
from robustlr.multiindex._arrays import centre_and_spread, check_widths, examples, matrix, unit_rows
from robustlr.multiindex._attacks import ATTACKS
from robustlr.multiindex._fit import Fit, check_fit, fit
from robustlr.multiindex._learners import sgd_features
from robustlr.multiindex._network import TwoLayer

_DEVIATIONS = 3  # The ReLUs' kinks cover this many standard deviations of the projected inputs, plus the radius.
_FREEDOM_FACTOR = 1.4  # Kim and Gu's (2004) guard against cross-validation that fits few examples too closely.


def two_phase(
    key: jax.Array,
    x: jax.Array,
    y: jax.Array,
    *,
    eps: float,
    features: jax.Array | Callable[..., jax.Array] = sgd_features,
    feature_share: float = 0.5,
    bias_range: float | None = None,
    train: str = "output",
    bound: float | None = None,
    attack: str = "strong",
    optimizer: optax.GradientTransformation | None = None,
    steps: int = 1000,
    batch_size: int = 128,
) -> Fit:
    """Learns features by standard training, freezes them with random biases, and fits the last layer under L2 attack.

    The fit runs on centred data of unit scale, so that one rate suits all units. Every argument but `optimizer`, and
    the resulting network and losses, are in the units of the data. `optimizer_state` is not, and cannot go on in `fit`.

    Args:
        key: A random key.
        x: The inputs, `[examples, d]`.
        y: The targets, `[examples]`.
        eps: The radius.
        features: A learner `features(key, x, y)`; set its options with `functools.partial`. Or the rows
            `[neurons, d]` themselves, which leaves every example to phase 2. Rows are normalised.
        feature_share: The random share of the examples that a learner gets. Phase 2 has the others.
        bias_range: The paper's r_b: each kink lies uniformly within this distance of the data's centre. By default 3
            standard deviations of the projected inputs, plus `eps`.
        train: See `fit`. `"biases"` and `"all"` train more than the paper's algorithm does, and are not convex.
        bound: See `fit`.
        attack: See `worst_case`.
        steps: The steps of phase 2.
        batch_size: The examples in each of them.
        optimizer: For phase 2. By default Adam, at a rate that falls to zero, with a ridge penalty on a. Its weight
            is chosen by generalised cross-validation on the clean examples, and is next to nothing without noise.

    Raises:
        FloatingPointError: Outside `jit`, if most steps were not finite.

    Examples:
        >>> target = robustlr.multiindex.teacher(jax.random.key(0), "he2", d=4)
        >>> x, y = target.sample(jax.random.key(1), 2000)
        >>> features = robustlr.multiindex.spectral_features
        >>> result = robustlr.multiindex.two_phase(jax.random.key(2), x, y, eps=0.1, features=features, attack="exact")
        >>> bool(result.losses[-100:].mean() < 0.1)  # A constant has the risk 1.
        True

    References:
        Mousavi-Hosseini, Javanmard and Erdogdu, "Robust Feature Learning for Multi-Index Models in High Dimensions",
        ICLR 2025. This is our form of its Algorithm 1. The scaling and the default optimizer are ours.
    """
    x, y = examples(x, y)
    check_number("eps", eps)
    check_choice("attack", attack, ATTACKS)
    check_fit(optax.identity() if optimizer is None else optimizer, steps, batch_size, train, bound, attack)
    if bias_range is not None:
        check_number("bias_range", bias_range, positive=True)
    split_key, feature_key, bias_key, fit_key = jax.random.split(key, 4)
    if callable(features):
        first, second = _divided(split_key, len(x), feature_share)
        features, x, y = features(feature_key, x[first], y[first]), x[second], y[second]
    W = unit_rows(matrix("features", features, "neurons, d")).astype(x.dtype)
    check_widths("features", W, "x", x)

    centre = x.mean(0)
    width, (mean, height) = centre_and_spread((x - centre) @ W.T)[1], centre_and_spread(y)
    reach = _DEVIATIONS + eps / width if bias_range is None else bias_range / width
    b = reach * jax.random.uniform(bias_key, (len(W),), x.dtype, -1, 1)
    x, y = (x - centre) / width, (y - mean) / height
    if optimizer is None:
        ridge = _ridge(jax.nn.relu(x @ W.T + b), y)
        penalty = optax.add_decayed_weights(2 * ridge, mask=lambda trained: {name: name == "a" for name in trained})
        optimizer = optax.chain(penalty, optax.adam(optax.cosine_decay_schedule(1 / len(W), steps)))
    result = fit(
        fit_key,
        TwoLayer(W, b, jnp.zeros_like(b), jnp.zeros_like(mean)),
        (x, y),
        eps=eps / width,
        optimizer=optimizer,
        steps=steps,
        batch_size=batch_size,
        train=train,
        bound=None if bound is None else bound * width / height,
        attack=attack,
    )
    if is_concrete(result.skipped) and 2 * result.skipped > steps:
        raise FloatingPointError(f"{result.skipped} of {steps} steps were not finite. Lower the optimizer's rate.")
    unit = result.network
    network = TwoLayer(unit.W, width * unit.b - unit.W @ centre, unit.a * height / width, mean)
    return dataclasses.replace(result, network=network, losses=result.losses * height**2)


@precise
def _ridge(hidden: jax.Array, y: jax.Array) -> jax.Array:
    """The weight of ||a||^2 beside the mean squared error that has the least generalised cross-validation score."""
    count, weights = len(y), jnp.geomspace(1e-4, 1e2, 25, dtype=y.dtype)[:, None]
    values, vectors = jnp.linalg.eigh(hidden.T @ hidden / count)
    values, products = jnp.maximum(values, 0), y @ hidden @ vectors / count
    errors = jnp.mean(y**2) - jnp.sum(products**2 * (values + 2 * weights) / (values + weights) ** 2, -1)
    left = 1 - _FREEDOM_FACTOR * jnp.sum(values / (values + weights), -1) / count
    return weights[jnp.argmin(jnp.where(left > 0, errors / left**2, jnp.inf)), 0]


def _divided(key: jax.Array, count: int, share: float) -> tuple[jax.Array, jax.Array]:
    check_number("feature_share", share, positive=True, below=1)
    if not 0 < (first := round(share * count)) < count:
        raise ValueError(f"Each phase needs examples, but feature_share={share} gives {first} of {count} to the first.")
    order = jax.random.permutation(key, count)
    return order[:first], order[first:]

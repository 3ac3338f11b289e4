"""The paper's Algorithm 1, in our form, for any regression data."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from robustlr._checks import check_integer, check_number
from robustlr.multiindex._arrays import centre_and_spread, check_widths, examples, matrix, unit_rows
from robustlr.multiindex._fit import Fit, fit
from robustlr.multiindex._learners import sgd_features
from robustlr.multiindex._network import TwoLayer

_DEVIATIONS = 3  # Of the projected inputs, which the kinks cover beyond the radius.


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
    the resulting network and losses, are in the units of the data.

    Args:
        key: A random key.
        x, y: `[examples, d]` and `[examples]`.
        eps: The radius.
        features: A learner `features(key, x, y)`; set its options with `functools.partial`. Or the rows
            `[neurons, d]` themselves, which leaves every example to phase 2. Rows are normalised.
        feature_share: The random share of the examples that a learner gets. Phase 2 has the others.
        bias_range: The paper's r_b: each kink lies uniformly within this distance of the data's centre. By default 3
            standard deviations of the projected inputs, plus `eps`.
        train, bound, attack, steps, batch_size: See `fit`. `"biases"` and `"all"` are looser than the paper's
            algorithm, and not convex.
        optimizer: For phase 2. By default Adam, at a rate that falls to zero.
    """
    x, y = examples(x, y)
    check_number("eps", eps)
    check_integer("steps", steps)
    for name, value in (("bias_range", bias_range), ("bound", bound)):
        if value is not None:
            check_number(name, value, positive=True)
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
    result = fit(
        fit_key,
        TwoLayer(W, b, jnp.zeros_like(b), jnp.zeros_like(mean)),
        ((x - centre) / width, (y - mean) / height),
        eps=eps / width,
        optimizer=optax.adam(optax.cosine_decay_schedule(1 / len(W), steps)) if optimizer is None else optimizer,
        steps=steps,
        batch_size=batch_size,
        train=train,
        bound=None if bound is None else bound * width / height,
        attack=attack,
    )
    unit = result.network
    network = TwoLayer(unit.W, width * unit.b - unit.W @ centre, unit.a * height / width, mean)
    return dataclasses.replace(result, network=network, losses=result.losses * height**2)


def _divided(key: jax.Array, count: int, share: float) -> tuple[jax.Array, jax.Array]:
    check_number("feature_share", share, positive=True, below=1)
    if not 0 < (first := round(share * count)) < count:
        raise ValueError(f"Each phase needs examples, but feature_share={share} gives {first} of {count} to the first.")
    order = jax.random.permutation(key, count)
    return order[:first], order[first:]

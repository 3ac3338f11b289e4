"""Phase 1: features from standard training.

A learner is a function `learner(key, x, y, *, neurons)` that gives unit rows `[neurons, d]`. Each centres x and y and
scales them by one number, so their units do not matter. All but `sgd_features` assume isotropic Gaussian inputs, and
are our own versions of earlier methods, written from descriptions. Those papers and this paper's Algorithms 2 and 3
were not available to us.
"""

import jax
import jax.numpy as jnp
import optax

from robustlr._checks import check_integer, check_number
from robustlr._linalg import orthonormalize, precise
from robustlr.multiindex._arrays import check_k, examples, independent, standardized, unit_rows
from robustlr.multiindex._fit import fit
from robustlr.multiindex._network import two_layer


def sgd_features(
    key: jax.Array,
    x: jax.Array,
    y: jax.Array,
    *,
    neurons: int = 100,
    optimizer: optax.GradientTransformation | None = None,
    steps: int = 3000,
    batch_size: int = 256,
    resample: bool = True,
) -> jax.Array:
    """The rows of a two-layer network after standard training of all its parameters, as in the authors' experiments.

    Args:
        key: A random key.
        x: The inputs, `[examples, d]`.
        y: The targets, `[examples]`.
        neurons: The number of rows.
        optimizer: By default SGD with momentum and weight decay. The decay wears away the part of each random row that
            the target does not need; the authors' `optax.sgd(0.01)` leaves most of it.
        steps: The number of steps.
        batch_size: The examples in each step.
        resample: Whether to choose the rows in proportion to |a_j| ||w_j||, each with its opposite. A neuron that the
            target does not need keeps its random direction, and normalising would give that a full place. False
            keeps every row, as the authors do.

    Returns:
        Unit rows, `[neurons, d]`.

    Examples:
        >>> target = robustlr.multiindex.teacher(jax.random.key(0), "he2", d=4)
        >>> x, y = target.sample(jax.random.key(1), 2000)
        >>> features = robustlr.multiindex.sgd_features(jax.random.key(2), x, y, neurons=16, steps=500)
        >>> bool(robustlr.multiindex.alignment(features, target.directions).overlap > 0.9)
        True

    References:
        Mousavi-Hosseini, Javanmard and Erdogdu, "Robust Feature Learning for Multi-Index Models in High Dimensions",
        ICLR 2025. The default optimizer and `resample` are ours.
    """
    x, y = _prepared(x, y, neurons)
    check_integer("steps", steps)
    if optimizer is None:
        descent = optax.sgd(optax.cosine_decay_schedule(0.05, steps), momentum=0.9)
        optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.add_decayed_weights(0.01), descent)
    start_key, key = jax.random.split(key)
    start = optax.tree.cast(two_layer(start_key, d=x.shape[1], neurons=neurons), x.dtype)
    trained = fit(key, start, (x, y), eps=0.0, optimizer=optimizer, steps=steps, batch_size=batch_size, train="all")
    W = trained.network.W
    if not resample:
        return unit_rows(W)
    shares, pairs = jnp.cumsum(jnp.abs(trained.network.a) * jnp.linalg.norm(W, axis=-1)), -(-neurons // 2)
    chosen = jnp.searchsorted(shares, shares[-1] * (jnp.arange(pairs) + 0.5) / pairs)
    return _with_opposites(unit_rows(W[chosen]), neurons)


def one_step_features(key: jax.Array, x: jax.Array, y: jax.Array, *, neurons: int = 100) -> jax.Array:
    """Features from one gradient step of a ReLU network whose output starts at zero.

    With r the residual of y's linear part beta, a random row w becomes the mean of r 1[<w, x> > 0] x. That sees only
    the directions in which the link's mean Hessian is not zero, so it fails for tanh and He3. The last two rows are
    beta and -beta. The arguments and the result are those of `sgd_features`.

    Examples:
        >>> target = robustlr.multiindex.teacher(jax.random.key(0), "he2", d=4)
        >>> x, y = target.sample(jax.random.key(1), 2000)
        >>> features = robustlr.multiindex.one_step_features(jax.random.key(2), x, y, neurons=16)
        >>> bool(robustlr.multiindex.alignment(features, target.directions).overlap > 0.9)
        True

    References:
        Damian, Lee and Soltanolkotabi, "Neural Networks can Learn Representations with Gradient Descent", 2022. This is
        our reconstruction of its idea.
    """
    x, y = _prepared(x, y, neurons, least=3)
    beta, residual = _linear_part(x, y)
    active = jax.random.normal(key, (neurons - 2, x.shape[1]), x.dtype) @ x.T > 0
    return unit_rows(jnp.vstack([(active * residual) @ x, beta, -beta]))


def batch_reuse_features(
    key: jax.Array, x: jax.Array, y: jax.Array, *, neurons: int = 100, batch_size: int = 8, rate: float = 0.3
) -> jax.Array:
    """Features for a target with one direction, from spherical SGD with two steps on each batch.

    Each row climbs the correlation of y with its own activation, He1, He2 and He3 added with random signs. Rows whose
    signs do not suit the link stay unaligned. The examples are read once, in a random order. The other arguments and
    the result are those of `sgd_features`.

    Args:
        batch_size: The examples of one batch.
        rate: The step is this over d, and a tenth of that for the second half.

    Examples:
        >>> target = robustlr.multiindex.teacher(jax.random.key(0), "he2", d=4)
        >>> x, y = target.sample(jax.random.key(1), 2000)
        >>> features = robustlr.multiindex.batch_reuse_features(jax.random.key(2), x, y, neurons=16)
        >>> bool(robustlr.multiindex.alignment(features, target.directions).rows.max() > 0.9)
        True

    References:
        Lee, Oko, Suzuki and Wu, "Neural network learns low-dimensional polynomials with SGD near the
        information-theoretic limit", 2024. This is our simplified version.
    """
    x, y = _prepared(x, y, neurons)
    check_integer("batch_size", batch_size)
    check_number("rate", rate, positive=True)
    (count, d), size = x.shape, min(batch_size, len(x))
    row_key, sign_key, order_key = jax.random.split(key, 3)
    signs = jax.random.rademacher(sign_key, (3, neurons, 1), x.dtype)

    def step(rows: jax.Array, batch: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        chosen, eta = batch
        for _ in range(2):
            z = rows @ x[chosen].T
            slopes = signs[0] + signs[1] * 2**0.5 * z + signs[2] * 1.5**0.5 * (z**2 - 1)
            gradient = (slopes * y[chosen]) @ x[chosen] / size
            rows = unit_rows(rows + eta * (gradient - jnp.sum(gradient * rows, -1, keepdims=True) * rows))
        return rows, None

    batches = jax.random.permutation(order_key, count)[: count - count % size].reshape(-1, size)
    etas = jnp.where(jnp.arange(len(batches)) < len(batches) / 2, rate / d, rate / d / 10).astype(x.dtype)
    return jax.lax.scan(step, unit_rows(jax.random.normal(row_key, (neurons, d), x.dtype)), (batches, etas))[0]


@precise
def spectral_features(key: jax.Array, x: jax.Array, y: jax.Array, *, neurons: int = 100, k: int = 1) -> jax.Array:
    """Rows spread over the `k` eigenvectors of the mean of r (x x' - I) with the largest eigenvalues in size.

    r is the residual of y's linear part, so this is blind to odd links such as tanh. At k = 1 the rows are parallel,
    which allows the exact attack.

    The other arguments and the result are those of `sgd_features`.

    Args:
        k: How many directions the target has.

    Examples:
        >>> target = robustlr.multiindex.teacher(jax.random.key(0), "he2", d=4)
        >>> x, y = target.sample(jax.random.key(1), 2000)
        >>> features = robustlr.multiindex.spectral_features(jax.random.key(2), x, y, neurons=16)
        >>> bool(robustlr.multiindex.alignment(features, target.directions).overlap > 0.9)
        True
    """
    x, y = _prepared(x, y, neurons)
    check_k(k, x.shape[1])
    residual = _linear_part(x, y)[1]  # Its mean is zero, so the identity drops out.
    values, vectors = jnp.linalg.eigh((x.T * residual) @ x / len(x))
    return spread_features(key, vectors.T[jnp.argsort(-jnp.abs(values))[:k]], neurons=neurons)


@precise
def spread_features(key: jax.Array, directions: jax.Array, *, neurons: int = 100) -> jax.Array:
    """Unit rows, uniform on the sphere of the span of known `directions` `[k, d]`, in pairs of opposite signs.

    Args:
        key: A random key.
        directions: `[k, d]`, linearly independent.
        neurons: The number of rows.

    Examples:
        >>> features = robustlr.multiindex.spread_features(jax.random.key(0), jnp.array([[3.0, 4.0]]), neurons=2)
        >>> print(np.abs(features[0]).round(2), bool(jnp.allclose(features[0], -features[1])))
        [0.6 0.8] True
    """
    directions = independent(directions)
    check_integer("neurons", neurons)
    half = unit_rows(jax.random.normal(key, (-(-neurons // 2), len(directions)), directions.dtype))
    return _with_opposites(half, neurons) @ orthonormalize(directions.T).T


def _with_opposites(rows: jax.Array, count: int) -> jax.Array:
    return jnp.vstack([rows, -rows])[:count]


def _prepared(x: jax.Array, y: jax.Array, neurons: int, least: int = 1) -> tuple[jax.Array, jax.Array]:
    x, y = examples(x, y)
    check_integer("neurons", neurons, low=least)
    return standardized(x), standardized(y)


def _linear_part(x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    beta = y @ x / len(x)
    return beta, y - x @ beta

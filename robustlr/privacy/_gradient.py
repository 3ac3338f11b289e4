"""DP-SGD's gradient (Abadi et al., 2016): a Poisson batch, clipped example by example, with noise on the sum."""

import functools
import operator
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from robustlr._checks import check_integer, check_number, check_trainable, is_concrete
from robustlr._tree import PyTree, varying_with
from robustlr.privacy._accounting import check_rate
from robustlr.privacy._batch import checked_rows, microbatch_shapes, poisson_batch
from robustlr.privacy._chacha import ordinary_key
from robustlr.privacy._sums import ExampleLoss, GradientInfo, Microbatch, Sums, add_clipped, add_plain


def gradient(
    key: jax.Array,
    loss_fn: ExampleLoss,
    params: PyTree,
    data: PyTree,
    *,
    sample_rate: float,
    clip: float | None,
    noise_multiplier: float,
    people: jax.Array | None = None,
    rows: jax.Array | None = None,
    declared_rows: int | None = None,
    microbatch: int | Mapping[int, int] = 32,
    lengths: jax.Array | None = None,
    fill: bool = False,
    sharding: jax.sharding.Sharding | None = None,
) -> tuple[PyTree, GradientInfo]:
    """One private gradient, which any Optax transform may follow at no further cost in privacy.

    Each of the n rows joins the batch with probability `sample_rate`. The result is the sum of their clipped
    gradients plus Gaussian noise, over `sample_rate` times n, which counts as public. The batch is processed in as
    many microbatches as it needs, so its size causes no compilation and no row is dropped. An empty batch gives noise.

    In short, it is (sum over the batch of g_i min(1, clip / |g_i|) + noise_multiplier clip z) / (sample_rate n), for
    the examples' gradients g_i and a standard Gaussian z.

    With `people`, a person takes the place of a row throughout. Each of the n people joins with all their rows, and
    their g_i is the mean of those rows' gradients. So a person moves the sum by at most `clip`, however many rows they
    have, and the accounting is the same.

    Args:
        key: New for each step, and SECRET: whoever knows it can subtract the noise. Take it from `secret_key`.
        loss_fn: `loss_fn(params, example, key)` gives one example's loss. The key is for dropout, and follows from
            that example's place in `rows`.
        params: What is trained. One norm covers all its leaves.
        data: All examples: arrays with a leading axis of rows.
        sample_rate: From above 0 to 1.
        clip: The longest gradient of an example; one that is not finite counts as zero. None, which needs a
            `noise_multiplier` of 0, is plain training on the same batches.
        noise_multiplier: The noise's standard deviation over `clip`; see `privacy.noise_multiplier`.
        people: A whole number for each row of `data`, which the rows of one person share, in any order. Only `rows`
            count. A row whose gradient is not finite is a zero in its person's mean.
        rows: The distinct rows of `data` to draw from, by default all. Entries of -1 pad it, so that clients of
            different sizes can share one program. Under `jit`, a repeated row joins the sum once at most, and
            one that `data` lacks never. Without `people`, both still count in n.
        declared_rows: The n to divide by, where the true number of rows or people is private.
        microbatch: The rows to differentiate at once. With `lengths`, a mapping from widths to such numbers.
        lengths: For right-padded sequences, how much of each row is real. The last axis of every array with two or
            more is then cut to the least width that holds the row, so `loss_fn` must ignore padding.
        fill: Whether shorter rows fill a wider microbatch. That is faster, but other rows then decide a row's padding.
            Weights that are made to overflow on padding would let one row move many, so use it only with your own.
        sharding: How to divide each microbatch's rows among devices.

    Returns:
        The gradient, in float32 or wider, and figures that are not private.

    Examples:
        Without noise, the gradients 0.5 and 10 are clipped to 0.5 and 1, and averaged:

        >>> key, loss = robustlr.privacy.secret_key(), lambda w, example, key: w * example
        >>> terms = {"sample_rate": 1.0, "clip": 1.0, "noise_multiplier": 0.0}
        >>> grad, info = robustlr.privacy.gradient(key, loss, jnp.zeros(()), jnp.array([0.5, 10.0]), **terms)
        >>> round(float(grad), 3), int(info.clipped)
        (0.75, 1)

        If both are one person's, their mean 5.25 is clipped to 1:

        >>> terms["people"] = jnp.array([7, 7])
        >>> round(float(robustlr.privacy.gradient(key, loss, jnp.zeros(()), jnp.array([0.5, 10.0]), **terms)[0]), 3)
        1.0

    References:
        Abadi et al., "Deep Learning with Differential Privacy", 2016.
    """
    check_trainable(params)
    check_rate(sample_rate)
    _check_noise(clip, noise_multiplier)
    if declared_rows is not None:
        check_integer("declared_rows", declared_rows)
    data = jax.tree.map(jnp.asarray, data)
    rows, shapes = checked_rows(data, rows), microbatch_shapes(data, microbatch, lengths)
    batch_key, example_key, noise_key = jax.random.split(key, 3)
    example_key = ordinary_key(example_key)
    batch = poisson_batch(batch_key, data, rows, sample_rate, lengths, people)
    params = varying_with(params, data, batch.size)
    added = functools.partial(add_plain if clip is None else functools.partial(add_clipped, clip), loss_fn, params)

    def add(size: int, width: int | None, narrower: int, carry: tuple[jax.Array, Sums]) -> tuple[jax.Array, Sums]:
        start, sums = carry
        wanted = start + jnp.arange(size)
        taken = operator.itemgetter(jnp.minimum(wanted, batch.size - 1))
        places, shares = jax.tree.map(taken, (batch.places, batch.shares))
        places = places if sharding is None else jax.lax.with_sharding_constraint(places, sharding)
        index = rows[places]
        examples = jax.tree.map(lambda x: x[index][..., :width] if x.ndim > 1 else x[index], data)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(example_key, places)
        real = (wanted < batch.size) & (fill | (taken(batch.widths) > narrower))
        return start + real.sum(dtype=jnp.int32), added(Microbatch(examples, keys, real, shares), sums)

    def due(longer_than: int, carry: tuple[jax.Array, Sums]) -> jax.Array:
        return (carry[0] < batch.size) & (batch.widths[carry[0]] > longer_than)

    empty = Sums.empty(params, by_person=people is not None and clip is not None)
    carry = varying_with((jnp.zeros((), jnp.int32), empty), data, batch.size)
    for (width, size), narrower in zip(shapes, [*(width or 0 for width, _ in shapes[1:]), -1], strict=True):
        step = functools.partial(add, size, width, narrower)
        carry = jax.lax.while_loop(functools.partial(due, narrower), step, carry)
    total, info, _ = carry[1]
    if clip is not None:
        total = _with_noise(noise_key, total, noise_multiplier * clip)
    expected = sample_rate * (jnp.maximum(batch.population, 1) if declared_rows is None else declared_rows)
    return jax.tree.map(lambda g: g / jnp.asarray(expected, g.dtype), total), info


def _with_noise(key: jax.Array, total: PyTree, deviation: Any) -> PyTree:
    """Adds Gaussian noise. One draw covers all leaves, as a draw for each would compile slower than the model."""
    leaves, structure = jax.tree.flatten(total)
    # A float32 normal never exceeds 5.4 standard deviations, so a larger output would prove that a row was present.
    # The scaled sum of four normals has the same variance and reaches twice as far.
    noise, start = jax.random.normal(key, (4, sum(g.size for g in leaves)), jnp.float32).sum(0) / 2, 0
    for index, g in enumerate(leaves):
        leaves[index] = g + (deviation * noise[start : start + g.size]).reshape(g.shape).astype(g.dtype)
        start += g.size
    return jax.tree.unflatten(structure, leaves)


def _check_noise(clip: float | None, noise_multiplier: float) -> None:
    check_number("noise_multiplier", noise_multiplier)
    if clip is not None:
        check_number("clip", clip, positive=True)
    elif not is_concrete(noise_multiplier) or noise_multiplier:
        raise ValueError("Noise protects nothing without clipping. Pass a clip norm, or noise_multiplier=0.")

"""DP-SGD's gradient (Abadi et al., 2016): a Poisson batch, clipped example by example, with noise on the sum."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from robustlr._checks import check_integer, check_number, check_trainable, is_concrete, on_private_rows
from robustlr._linalg import widen
from robustlr._tree import PyTree, varying_with
from robustlr.privacy._accounting import check_rate
from robustlr.privacy._chacha import ordinary_key

ExampleLoss = Callable[[PyTree, PyTree, jax.Array], jax.Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GradientInfo:
    """Sums over a step's batch. They are NOT private: no guarantee covers showing or storing them.

    Attributes:
        examples: The size of the batch.
        loss: The sum of the finite losses.
        clipped: The examples whose gradient was longer than the clip norm.
        nonfinite: The examples whose gradient, or without clipping whose loss, was not finite.
    """

    examples: jax.Array
    loss: jax.Array
    clipped: jax.Array
    nonfinite: jax.Array


def gradient(
    key: jax.Array,
    loss_fn: ExampleLoss,
    params: PyTree,
    data: PyTree,
    *,
    sample_rate: float,
    clip: float | None,
    noise_multiplier: float,
    rows: jax.Array | None = None,
    declared_rows: int | None = None,
    microbatch: int | Mapping[int, int] = 32,
    lengths: jax.Array | None = None,
    sharding: jax.sharding.Sharding | None = None,
) -> tuple[PyTree, GradientInfo]:
    """One private gradient, which any Optax transform may follow at no further cost in privacy.

    Each of the n rows joins the batch with probability `sample_rate`. The result is the sum of their clipped
    gradients plus Gaussian noise, over `sample_rate` times n, which counts as public. The batch is processed in as
    many microbatches as it needs, so its size causes no compilation and no row is dropped. An empty batch gives noise.

    In short, it is (sum over the batch of g_i min(1, clip / |g_i|) + noise_multiplier clip z) / (sample_rate n), for
    the examples' gradients g_i and a standard Gaussian z.

    Args:
        key: New for each step, and SECRET: whoever knows it can subtract the noise. Take it from `secret_key`.
        loss_fn: `loss_fn(params, example, key)` gives one example's loss. The key is that example's, for dropout.
        params: What is trained. One norm covers all its leaves.
        data: All examples: arrays with a leading axis of rows.
        sample_rate: From above 0 to 1.
        clip: The longest gradient of an example; one that is not finite counts as zero. None, which needs a
            `noise_multiplier` of 0, is plain training on the same batches.
        noise_multiplier: The noise's standard deviation over `clip`; see `privacy.noise_multiplier`.
        rows: The distinct rows of `data` to draw from, by default all. Entries of -1 pad it, so that clients of
            different sizes can share one program. Under `jit`, a repeated row joins the sum once at most, and
            one that `data` lacks never. Both still count in n.
        declared_rows: The n to divide by, where the true number of rows is private.
        microbatch: The examples to differentiate at once. With `lengths`, a mapping from widths to such numbers.
        lengths: For right-padded sequences, how much of each row is real. The last axis of every array with two or
            more is then cut to the least width that holds a microbatch, so `loss_fn` must ignore padding.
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

    References:
        Abadi et al., "Deep Learning with Differential Privacy", 2016.
    """
    check_trainable(params)
    check_rate(sample_rate)
    _check_noise(clip, noise_multiplier)
    if declared_rows is not None:
        check_integer("declared_rows", declared_rows)
    data = jax.tree.map(jnp.asarray, data)
    rows, shapes = _checked_rows(data, rows), _microbatch_shapes(data, microbatch, lengths)
    batch_key, example_key, noise_key = jax.random.split(key, 3)
    example_key = ordinary_key(example_key)
    order, ranking, count = _poisson_batch(
        batch_key, _distinct(rows, len(jax.tree.leaves(data)[0])), sample_rate, lengths
    )
    params = varying_with(params, data, count)
    sums = functools.partial(_plain_sums if clip is None else functools.partial(_clipped_sums, clip), loss_fn, params)

    def add(size: int, width: int | None, carry: Any) -> Any:
        start, totals = carry
        places = start + jnp.arange(size)
        index = order[jnp.minimum(places, count - 1)]
        index = index if sharding is None else jax.lax.with_sharding_constraint(index, sharding)
        batch = jax.tree.map(lambda x: x[index][..., :width] if x.ndim > 1 else x[index], data)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(example_key, index)
        return start + size, jax.tree.map(jnp.add, totals, sums(batch, keys, places < count))

    def due(longer_than: int, carry: Any) -> jax.Array:
        return (carry[0] < count) & (ranking[carry[0]] > longer_than)

    zero = jnp.zeros((), jnp.int32)
    zeros = jax.tree.map(lambda p: widen(jnp.zeros_like(p)), params)
    carry = varying_with((zero, (zeros, GradientInfo(zero, zero.astype(jnp.float32), zero, zero))), data, count)
    for (width, size), narrower in zip(shapes, [*(width or 0 for width, _ in shapes[1:]), -1], strict=True):
        carry = jax.lax.while_loop(functools.partial(due, narrower), functools.partial(add, size, width), carry)
    total, info = carry[1]
    if clip is not None:
        total = _with_noise(noise_key, total, noise_multiplier * clip)
    expected = sample_rate * (jnp.maximum(jnp.sum(rows >= 0), 1) if declared_rows is None else declared_rows)
    return jax.tree.map(lambda g: g / jnp.asarray(expected, g.dtype), total), info


def _poisson_batch(
    key: jax.Array, rows: jax.Array, rate: float, lengths: jax.Array | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`rows` with the batch first and its longest row foremost, their lengths, and the size of the batch."""
    # A float32 uniform would round the probability up; this rounds it down.
    threshold = jnp.floor(widen(jnp.asarray(rate)) * 2.0**32).astype(jnp.uint32)
    drawn = (rows >= 0) & ((jax.random.bits(key, rows.shape, jnp.uint32) < threshold) | (rate >= 1))
    if lengths is None:
        return rows[jnp.nonzero(drawn, size=len(rows))[0]], jnp.zeros_like(rows), drawn.sum()
    descending, order = jax.lax.sort((jnp.where(drawn, -jnp.asarray(lengths, jnp.int32)[rows], 1), rows), num_keys=1)
    return order, -descending, drawn.sum()


def _clipped_sums(
    clip: float, loss_fn: ExampleLoss, params: PyTree, batch: PyTree, keys: jax.Array, real: jax.Array
) -> tuple[PyTree, GradientInfo]:
    with on_private_rows(True):
        losses, grads = jax.vmap(jax.value_and_grad(_scalar(loss_fn)), (None, 0, 0))(params, batch, keys)
    grads = jax.tree.map(widen, grads)
    norms = jnp.sqrt(sum(jnp.square(g).reshape(len(g), -1).sum(1) for g in jax.tree.leaves(grads)))
    kept = real & jnp.isfinite(norms)
    factors = jnp.where(kept, clip / jnp.maximum(norms, clip), 0)

    def total(g: jax.Array) -> jax.Array:
        selected = jnp.where(kept.reshape(-1, *[1] * (g.ndim - 1)), g, 0)
        return jnp.tensordot(factors.astype(g.dtype), selected, 1, precision="highest")

    return jax.tree.map(total, grads), _info(real, losses, kept & (norms > clip), real & ~kept)


def _plain_sums(
    loss_fn: ExampleLoss, params: PyTree, batch: PyTree, keys: jax.Array, real: jax.Array
) -> tuple[PyTree, GradientInfo]:
    def total(params: PyTree) -> tuple[jax.Array, jax.Array]:
        losses = jax.vmap(_scalar(loss_fn), (None, 0, 0))(params, batch, keys)
        return jnp.where(real, losses, 0).sum(), losses

    grads, losses = jax.grad(total, has_aux=True)(params)
    return jax.tree.map(widen, grads), _info(real, losses, jnp.zeros_like(real), real & ~jnp.isfinite(losses))


def _info(real: jax.Array, losses: jax.Array, clipped: jax.Array, nonfinite: jax.Array) -> GradientInfo:
    loss = jnp.where(real & jnp.isfinite(losses), losses, 0).sum(dtype=jnp.float32)
    examples, clipped, nonfinite = (mask.sum(dtype=jnp.int32) for mask in (real, clipped, nonfinite))
    return GradientInfo(examples, loss, clipped, nonfinite)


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


def _scalar(loss_fn: ExampleLoss) -> ExampleLoss:
    def checked(params: PyTree, example: PyTree, key: jax.Array) -> jax.Array:
        loss = loss_fn(params, example, key)
        if jnp.size(loss) != 1:
            raise ValueError(f"loss_fn must give one number for one example, got the shape {jnp.shape(loss)}.")
        return jnp.reshape(loss, ())

    return checked


def _check_noise(clip: float | None, noise_multiplier: float) -> None:
    check_number("noise_multiplier", noise_multiplier)
    if clip is not None:
        check_number("clip", clip, positive=True)
    elif not is_concrete(noise_multiplier) or noise_multiplier:
        raise ValueError("Noise protects nothing without clipping. Pass a clip norm, or noise_multiplier=0.")


def _checked_rows(data: PyTree, rows: jax.Array | None) -> jax.Array:
    counts = {x.shape[0] if x.ndim else 0 for x in jax.tree.leaves(data)}
    if len(counts) != 1 or not (count := min(counts)):
        raise ValueError(f"data must be arrays with one number of rows, at least 1; got {sorted(counts)}.")
    if rows is None:
        return jnp.arange(count, dtype=jnp.int32)
    if jnp.ndim(rows) != 1 or not jnp.size(rows) or not jnp.issubdtype(jnp.asarray(rows).dtype, jnp.integer):
        raise ValueError(f"rows must be a vector of indices, and not empty; got the shape {jnp.shape(rows)}.")
    if is_concrete(rows):
        real = [row for row in jax.device_get(rows) if row >= 0]
        if not real or max(real) >= count or len(set(real)) < len(real):
            raise ValueError(f"rows must hold distinct indices below {count}, and at least one.")
    return jnp.asarray(rows, jnp.int32)


def _distinct(rows: jax.Array, count: int) -> jax.Array:
    """`rows` with padding in place of every entry that is out of range, or that an earlier one repeats."""
    places, real = jnp.arange(len(rows), dtype=jnp.int32), (rows >= 0) & (rows < count)
    slots = jnp.where(real, rows, count)
    firsts = jnp.full(count + 1, len(rows), jnp.int32).at[slots].min(places)
    return jnp.where(real & (firsts[slots] == places), rows, -1)


def _microbatch_shapes(
    data: PyTree, microbatch: int | Mapping[int, int], lengths: jax.Array | None
) -> list[tuple[int | None, int]]:
    """Pairs of a width and a number of rows, the widest first."""
    if isinstance(microbatch, Mapping) == (lengths is None):
        raise ValueError("Pass lengths together with a mapping from widths to rows as microbatch, or neither.")
    if not isinstance(microbatch, Mapping):
        check_integer("microbatch", microbatch)
        return [(None, microbatch)]
    for number in (*microbatch, *microbatch.values()):
        check_integer("microbatch", number)
    widest = max((x.shape[-1] for x in jax.tree.leaves(data) if x.ndim > 1), default=1)
    if max(microbatch, default=0) < widest:
        raise ValueError(f"microbatch needs a width that holds the data's {widest}; got {sorted(microbatch)}.")
    return sorted(microbatch.items(), reverse=True)

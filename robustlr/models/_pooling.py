"""Pooling of channels-last images.

The maxima have derivatives of their own, which remember the winning position in one byte. On CPU that takes a
fraction of the time and memory of `reduce_window`'s derivative. Among equal values the first wins.
"""

import contextlib
import contextvars
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

_NATIVE = contextvars.ContextVar("native_pooling", default=False)


@contextlib.contextmanager
def native_pooling() -> Iterator[None]:
    """Traces the maxima as `reduce_window`, which exporters know as one operation."""
    token = _NATIVE.set(True)
    try:
        yield
    finally:
        _NATIVE.reset(token)


def _native_maximum(x: jax.Array, size: int, padding: int) -> jax.Array:
    sides = (0, 0), (padding, padding), (padding, padding), (0, 0)
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, size, size, 1), (1, 2, 2, 1), sides)


def max_pool(x: jax.Array) -> jax.Array:
    """The maximum of each 2 x 2 block."""
    if _NATIVE.get():
        return _native_maximum(x, 2, 0)
    n, height, width, channels = x.shape
    x = x[:, : height // 2 * 2, : width // 2 * 2]
    return _block_maximum(x.reshape(n, height // 2, 2, width // 2, 2, channels))


@jax.custom_jvp
def _block_maximum(blocks: jax.Array) -> jax.Array:
    return functools.reduce(jnp.maximum, _corners(blocks))


@_block_maximum.defjvp
def _block_maximum_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    maximum = _block_maximum(*primals)
    winner = _first_equal(_corners(*primals), maximum)[:, :, None, :, None]
    return maximum, jnp.where(winner == np.arange(4, dtype=np.int8).reshape(2, 1, 2, 1), *tangents, 0).sum((2, 4))


def _corners(blocks: jax.Array) -> list[jax.Array]:
    return [blocks[:, :, i, :, j] for i in range(2) for j in range(2)]


def overlapping_max_pool(x: jax.Array) -> jax.Array:
    """A 3 x 3 maximum at stride 2 and padding 1, one axis at a time."""
    if _NATIVE.get():
        return _native_maximum(x, 3, 1)
    for axis in (1, 2):
        if x.shape[axis] % 2:
            x = jnp.pad(x, [(0, int(i == axis)) for i in range(4)], constant_values=-jnp.inf)
        x = _sliding_maximum(x.reshape(*x.shape[:axis], -1, 2, *x.shape[axis + 1 :]), axis)
    return x


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _sliding_maximum(pairs: jax.Array, axis: int) -> jax.Array:
    """The largest of each pair, and of the second entry of the pair before it along `axis`."""
    return functools.reduce(jnp.maximum, _window(pairs, axis))


@_sliding_maximum.defjvp
def _sliding_maximum_jvp(
    axis: int, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    maximum = _sliding_maximum(*primals, axis)
    winner = jnp.expand_dims(_first_equal(_window(*primals, axis), maximum), axis + 1)
    place = np.arange(2, dtype=np.int8).reshape(2, *[1] * (3 - axis))
    own = jnp.where(winner == place + 1, *tangents, 0).sum(axis + 1)
    lent = jnp.where((_shift(winner, axis, -1, 1) == 0) & (place == 1), *tangents, 0).sum(axis + 1)
    return maximum, own + _shift(lent, axis, 1, 0)


def _window(pairs: jax.Array, axis: int) -> list[jax.Array]:
    first, second = (jax.lax.index_in_dim(pairs, i, axis + 1, keepdims=False) for i in range(2))
    return [_shift(second, axis, 1, -jnp.inf), first, second]


def _shift(x: jax.Array, axis: int, by: int, fill: float) -> jax.Array:
    return jax.lax.pad(x, jnp.array(fill, x.dtype), [(by, -by, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)])


def _first_equal(candidates: list[jax.Array], value: jax.Array) -> jax.Array:
    index = jnp.zeros_like(value, jnp.int8)
    for position in reversed(range(len(candidates))):
        index = jnp.where(candidates[position] == value, position, index)
    return index


def adaptive_average_pool(x: jax.Array, size: int) -> jax.Array:
    """Averages over `size` x `size` windows that cover the image, whatever its own size."""

    def windows(length: int) -> np.ndarray:
        index, position = np.arange(size)[:, None], np.arange(length)
        inside = (position >= index * length // size) & (position * size < (index + 1) * length)
        return (inside / inside.sum(1, keepdims=True)).astype(x.dtype)

    return jnp.einsum("nhwc,ih,jw->nijc", x, windows(x.shape[1]), windows(x.shape[2]))

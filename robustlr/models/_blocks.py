"""Pieces that the zoo's models share. Images are channels-last."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

HE = nnx.initializers.he_normal()


class Constant(nnx.Variable):
    """A value that belongs to the model and is never trained."""


class Normalize(nnx.Module):
    """Standardises each channel inside the model, so that attack radii stay in the units of the data."""

    def __init__(self, channels: int) -> None:
        self.mean = Constant(jnp.zeros(channels))
        self.std = Constant(jnp.ones(channels))

    def __call__(self, x: jax.Array) -> jax.Array:
        return (x - self.mean[...]) / self.std[...]


def conv(n_in: int, n_out: int, size: int, *, stride: int = 1, bias: bool = False, rngs: nnx.Rngs) -> nnx.Conv:
    """Padded evenly on both sides, as PyTorch's checkpoints expect."""
    return nnx.Conv(n_in, n_out, (size, size), stride, padding=size // 2, use_bias=bias, kernel_init=HE, rngs=rngs)


def batch_norm(channels: int, *, rngs: nnx.Rngs) -> nnx.BatchNorm:
    return nnx.BatchNorm(channels, momentum=0.9, rngs=rngs)


def max_pool(x: jax.Array) -> jax.Array:
    """The maximum of each 2 x 2 block. On CPU its gradient is far cheaper than `reduce_window`'s."""
    n, height, width, channels = x.shape
    x = x[:, : height // 2 * 2, : width // 2 * 2]
    return x.reshape(n, height // 2, 2, width // 2, 2, channels).max(axis=(2, 4))


def overlapping_max_pool(x: jax.Array) -> jax.Array:
    """A 3 x 3 maximum at stride 2 and padding 1, one axis at a time."""
    for axis in (1, 2):
        end = (x.shape[axis] + 1) // 2 * 2 - 1
        padded = jnp.pad(x, [(1, 1) if i == axis else (0, 0) for i in range(4)], constant_values=-jnp.inf)
        a, b, c = (jax.lax.slice_in_dim(padded, start, start + end, 2, axis) for start in range(3))
        x = jnp.maximum(jnp.maximum(a, b), c)
    return x


def adaptive_average_pool(x: jax.Array, size: int) -> jax.Array:
    """Averages over `size` x `size` windows that cover the image, whatever its own size."""

    def windows(length: int) -> np.ndarray:
        index, position = np.arange(size)[:, None], np.arange(length)
        inside = (position >= index * length // size) & (position * size < (index + 1) * length)
        return (inside / inside.sum(1, keepdims=True)).astype(x.dtype)

    return jnp.einsum("nhwc,ih,jw->nijc", x, windows(x.shape[1]), windows(x.shape[2]))

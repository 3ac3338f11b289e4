"""A 3 x 3 convolution by Winograd's F(2 x 2, 3 x 3) (Lavin and Gray, 2016): 16 products for 4 outputs, not 36."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def winograd(x: jax.Array, kernel: jax.Array, padding: tuple[tuple[int, int], ...], **options: Any) -> jax.Array:
    """Convolves `[batch, rows, columns, n_in]` with `[3, 3, n_in, n_out]` at stride 1."""
    rows, columns = (length + sum(pair) - 2 for length, pair in zip(x.shape[1:3], padding, strict=True))
    even = [(low, high + length % 2, 0) for (low, high), length in zip(padding, (rows, columns), strict=True)]
    x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *even, (0, 0, 0)])
    # Each transform adds a leading axis of length 4. Applied twice to one axis number, it acts on columns, then rows.
    tiles, kernel = _inputs(_inputs(x)), _taps(_taps(kernel))
    products = jnp.matmul(tiles.reshape(16, -1, x.shape[-1]), kernel.reshape(16, *kernel.shape[2:]), **options)
    return _outputs(_outputs(products.reshape(*tiles.shape[:-1], -1)))[:, :rows, :columns]


def _inputs(x: jax.Array) -> jax.Array:
    even, odd = jnp.unstack(x.reshape(*x.shape[:2], -1, 2, *x.shape[3:]), axis=3)
    a, b, c, d = even[:, :, :-1], odd[:, :, :-1], even[:, :, 1:], odd[:, :, 1:]
    return jnp.stack([a - c, b + c, c - b, b - d])


def _taps(kernel: jax.Array) -> jax.Array:
    a, b, c = jnp.unstack(kernel, axis=1)
    return jnp.stack([a, (a + b + c) / 2, (a - b + c) / 2, c])


def _outputs(products: jax.Array) -> jax.Array:
    a, b, c, d = jnp.unstack(products)
    pairs = jnp.stack([a + b + c, b - c - d], axis=3)
    return pairs.reshape(*pairs.shape[:2], -1, *pairs.shape[4:])

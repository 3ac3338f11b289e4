"""Mixes each input of a batch with its neighbour, so that a few hundred inputs go a long way.

The dense model is nearly sure of what it was trained on, so its answers to such blends tell far more.
"""

import jax
import jax.numpy as jnp

from robustlr.data import PADDING

_MOST = 0.5  # The neighbour's share.


def blend_numbers(key: jax.Array, x: jax.Array) -> jax.Array:
    """A weighted mean of the two (Beyer et al., 2022)."""
    shares = jax.random.uniform(key, (len(x),) + (1,) * (x.ndim - 1), x.dtype, 0, _MOST)
    return x + shares * (jnp.roll(x, 1, 0) - x)


def blend_texts(key: jax.Array, x: jax.Array) -> jax.Array:
    """A stretch of tokens gives way to the neighbour's at the same places. Both texts' first and last are left out."""
    other, places = jnp.roll(x, 1, 0), jnp.arange(x.shape[1])
    inner = jnp.sum((x != PADDING) & (other != PADDING), 1, keepdims=True) - 2
    share, place = jax.random.uniform(key, (2, len(x), 1))
    length = _MOST * share * inner
    start = 1 + place * (inner - length)
    return jnp.where((start <= places) & (places < start + length) & (places <= inner), other, x)

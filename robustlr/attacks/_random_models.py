"""How attacks measure a random model. A draw is one call of the model with its own random key.

A random model is right on an example with some probability. Its robust accuracy is the mean, over examples, of the
lowest such probability within the radius. One wrong answer therefore proves nothing, and a point that was chosen on
some draws must be judged on others. So each step averages gradients over new draws, candidate points are compared on
shared draws, and the final verdict uses draws that the search never saw.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from robustlr.attacks._losses import is_correct, negative_margin

SEARCH_DRAWS = 20  # For a gradient, and for comparing the points of one run.
VERDICT_DRAWS = 64  # For a verdict, and for comparing the points of different runs.


def example_keys(key: jax.Array, index: jax.Array) -> jax.Array:
    """A key for each example in `index`. If `key` is already an array of keys, it is returned as it is."""
    return key if jax.random.key_data(key).ndim > 1 else jax.vmap(jax.random.fold_in, (None, 0))(key, index)


def folded(keys: jax.Array, number: Any) -> jax.Array:
    return jax.vmap(jax.random.fold_in, (0, None))(keys, number)


def over_draws(fn: Callable[[jax.Array], jax.Array], keys: jax.Array, draws: int) -> jax.Array:
    """`fn(keys)` for each draw, stacked. It holds one draw's activations at a time, under `grad` too."""
    return jax.lax.map(jax.checkpoint(lambda number: fn(folded(keys, number))), jnp.arange(draws))


def correct_share(logits: jax.Array, y: jax.Array) -> jax.Array:
    """The share of draws in which each example is correct, from logits `[draws, batch, classes]`."""
    return jnp.mean(is_correct(logits, y), 0, jnp.float32)


def standing(logits: jax.Array, y: jax.Array) -> jax.Array:
    """`correct_share`, with ties broken by the mean margin. It is positive if any draw is correct."""
    lead = jnp.nan_to_num(negative_margin(logits, y).mean(0), nan=jnp.inf)
    return correct_share(logits, y) - (2 + jnp.arctan(lead).astype(jnp.float32)) / (4 * len(logits))


def as_mask(key: jax.Array, shares: jax.Array) -> jax.Array:
    """A random mask that is true with the probabilities `shares`. Its count is within 1 of their sum."""
    counts = jnp.round(VERDICT_DRAWS * shares).astype(jnp.int32)
    is_sharded = any(jax.typeof(counts).sharding.spec)  # JAX has no cumsum along an explicitly sharded axis.
    whole = jax.sharding.reshard(counts, jax.sharding.PartitionSpec()) if is_sharded else counts
    running = jnp.cumsum(whole) + jax.random.randint(key, (), 0, VERDICT_DRAWS)
    return running % VERDICT_DRAWS < counts

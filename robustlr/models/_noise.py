"""Gives a key to a user's model that draws noise in inference mode, as a random defence does."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from robustlr._tree import PyTree, is_key, named_leaves, replace_leaves
from robustlr.attacks import example_keys, over_draws


def advancing(before: PyTree, after: PyTree) -> list[str]:
    """The paths of the keys and counters that a call has moved. Noise from any other key is a constant."""
    old, new = (named_leaves(jax.tree.map(_bits, state)) for state in (before, after))
    whole = [path for path, leaf in old.items() if jnp.issubdtype(leaf.dtype, jnp.integer)]
    return [path for path in whole if not np.array_equal(old[path], new[path])]


def reseeded(state: PyTree, paths: list[str], key: jax.Array) -> PyTree:
    """`state` with the keys and counters at `paths` drawn from `key`."""
    leaves, fresh = named_leaves(state), {}
    for number, path in enumerate(paths):
        leaf, like = leaves[path], _bits(leaves[path])
        bits = jax.random.bits(jax.random.fold_in(key, number), like.shape, jnp.uint32).astype(like.dtype)
        fresh[path] = jax.random.wrap_key_data(bits, impl=jax.random.key_impl(leaf)) if is_key(leaf) else bits
    return replace_leaves(state, fresh)


def drawn_logits(
    model: Callable[[jax.Array, jax.Array], jax.Array], key: jax.Array, x: jax.Array, draws: int, first: int = 0
) -> jax.Array:
    """`[draws, batch, classes]`. The examples are numbered from `first`, and each has draws of its own."""
    separately = jax.vmap(lambda example, key: model(example[None], key)[0])
    return over_draws(lambda keys: separately(x, keys), example_keys(key, first + jnp.arange(len(x))), draws)


def _bits(leaf: jax.Array) -> jax.Array:
    return jax.random.key_data(leaf) if is_key(leaf) else jnp.asarray(leaf)

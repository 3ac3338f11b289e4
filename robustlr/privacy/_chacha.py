"""JAX keys of 256 bits, whose random numbers come from the ChaCha20 cipher (Bernstein, 2008; RFC 8439).

JAX's own keys have 64 bits, few enough to search for the one that explains a model's noise.
"""

import functools
import math
import secrets

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl

_CONSTANTS = np.frombuffer(b"expand 32-byte k", "<u4")
_KEY_WORDS, _BLOCK_WORDS, _ROUNDS = 8, 16, 20
_TURNS = np.array([[4 * row + (column + turn * row) % 4 for row, column in np.ndindex(4, 4)] for turn in (1, -1)])
_COUNTER = 12  # The counter's index in a block, after the constants and the key.
_BITS, _SPLIT, _FOLD_IN = range(3)  # Each use has a nonce of its own, so that no two share a block.


def secret_key() -> jax.Array:
    """A key of 256 bits from the operating system, for a cryptographic generator. Not under `jit`.

    `jax.random` splits it and draws from it as from any other key.

    Examples:
        >>> jax.random.key_data(robustlr.privacy.secret_key()).shape  # Eight words of 32 bits.
        (8,)

    References:
        Bernstein, "ChaCha, a variant of Salsa20", 2008; RFC 8439.
    """
    return key_from_bytes(secrets.token_bytes(4 * _KEY_WORDS))


def key_from_bytes(entropy: bytes) -> jax.Array:
    return jax.random.wrap_key_data(jnp.asarray(np.frombuffer(entropy, "<u4")), impl=_GENERATOR)


def ordinary_key(key: jax.Array) -> jax.Array:
    """A key for draws that need no secrecy, such as dropout's. It tells nothing about a secret `key`."""
    if jax.random.key_data(key).shape[-1] != _KEY_WORDS:
        return key
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="threefry2x32")


def blocks(key: jax.Array, counters: jax.Array, nonce: tuple[int, int, int]) -> jax.Array:
    """The cipher's block for each counter, `[16, counters]`, from the 8 words of a key."""
    words = jnp.concatenate([_CONSTANTS, key, np.array([0, *nonce], np.uint32)])
    start = jnp.where(np.arange(_BLOCK_WORDS)[:, None] == _COUNTER, counters, words[:, None])
    return start + jax.lax.fori_loop(0, _ROUNDS, _round, start)


def _round(index: jax.Array, state: jax.Array) -> jax.Array:
    """Mixes each column of the 4 x 4 words. Then it turns the diagonals into columns, or the next time back."""
    a, b, c, d = jnp.split(state, 4)
    for first, second in ((16, 12), (8, 7)):
        a += b
        d = _rotated(d ^ a, first)
        c += d
        b = _rotated(b ^ c, second)
    return jnp.concatenate([a, b, c, d])[jnp.asarray(_TURNS)[index % 2]]


def _rotated(x: jax.Array, bits: int) -> jax.Array:
    return (x << bits) | (x >> (32 - bits))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _random_bits(key: jax.Array, width: int, shape: tuple[int, ...]) -> jax.Array:
    count = math.prod(shape) * (2 if width == 64 else 1)
    words = blocks(key, jnp.arange(-(-count // _BLOCK_WORDS), dtype=jnp.uint32), (_BITS, 0, 0)).ravel()[:count]
    if width == 64:
        return jax.lax.bitcast_convert_type(words.reshape(*shape, 2), jnp.uint64)
    return words.reshape(shape).astype(f"uint{width}")


@functools.partial(jax.jit, static_argnums=1)
def _split(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    counters = jnp.arange(math.prod(shape), dtype=jnp.uint32)
    return blocks(key, counters, (_SPLIT, 0, 0))[:_KEY_WORDS].T.reshape(*shape, _KEY_WORDS)


@jax.jit
def _fold_in(key: jax.Array, number: jax.Array) -> jax.Array:
    return blocks(key, jnp.asarray(number, jnp.uint32)[None], (_FOLD_IN, 0, 0))[:_KEY_WORDS, 0]


def _seed(seed: jax.Array) -> jax.Array:
    return jnp.zeros(_KEY_WORDS, jnp.uint32).at[0].set(seed.astype(jnp.uint32))


_GENERATOR = define_prng_impl(
    key_shape=(_KEY_WORDS,),
    seed=_seed,
    split=_split,
    random_bits=_random_bits,
    fold_in=_fold_in,
    name="chacha20",
    tag="chacha20",
)

"""What the transformers share."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

Tokens = dict[str, jax.Array]

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x / math.sqrt(2))),  # `jax.nn.gelu` takes the slower erfc.
    "gelu_new": functools.partial(jax.nn.gelu, approximate=True),
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
}


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A checkpoint's sizes and settings. `family` is `"bert"`, `"roberta"`, `"distilbert"`, `"llama"` or `"gpt2"`."""

    family: str
    vocabulary: int
    width: int
    hidden: int
    depth: int
    heads: int
    shared_heads: int
    head_width: int
    positions: int
    types: int
    padding_id: int
    activation: str
    norm_epsilon: float
    dropout: float
    attention_dropout: float
    head_dropout: float
    rope_base: float
    attention_bias: bool
    mlp_bias: bool
    tied: bool
    skips_padding_id: bool = False  # Whether a decoder's stock head passes over that id at the end of a text too.
    embedding_dropout: float = 0.0  # GPT-2 alone has a rate of its own for this.

    @property
    def is_decoder(self) -> bool:
        return self.family in ("llama", "gpt2")

    @property
    def most_tokens(self) -> int:
        return self.positions - (self.padding_id + 1 if self.family == "roberta" else 0)


class Dropout:
    """The dropout of one call, with a new mask each time. Without a key it drops nothing."""

    def __init__(self, key: jax.Array | None) -> None:
        self._key, self._count = key, itertools.count()

    def __call__(self, x: jax.Array, rate: float) -> jax.Array:
        if self._key is None or not rate:
            return x
        kept = jax.random.bernoulli(jax.random.fold_in(self._key, next(self._count)), 1 - rate, x.shape)
        return jnp.where(kept, x / (1 - rate), 0)


def layer_norm(a: Architecture, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(a.width, epsilon=a.norm_epsilon, use_fast_variance=False, rngs=rngs)


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, allowed: jax.Array | None, drop: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """Attention on `[batch, tokens, heads, width]`, where `k` and `v` may have fewer heads; the heads are then joined.

    `allowed` is `[batch, tokens or 1, tokens]`, or None for all. A token that may see none stays finite.
    """
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    # With the heads first, XLA transposes these three and not the scores, which are far larger on long texts.
    q, k, v = (x.swapaxes(1, 2) for x in (q / math.sqrt(q.shape[-1]), k, v))
    scores = jnp.einsum("bhqd,bhkd->bhqk", q, k)
    if allowed is not None:
        scores = jnp.where(allowed[:, None], scores, jnp.finfo(scores.dtype).min)
    attended = jnp.einsum("bhqk,bhkd->bhqd", drop(jax.nn.softmax(scores)), v).swapaxes(1, 2)
    return attended.reshape(*attended.shape[:2], -1)


def learned_places(mask: jax.Array, a: Architecture) -> jax.Array:
    """Each token's row in a table of positions. Padding past its end takes the first, as a missing row reads as NaN."""
    places = jnp.arange(mask.shape[1])
    return jnp.where(mask | (places < a.positions), places, 0)

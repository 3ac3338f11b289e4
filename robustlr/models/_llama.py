"""Llama-style decoders, such as SmolLM, up to their last hidden states."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from robustlr.models._attention import ACTIVATIONS, Architecture, Dropout, Tokens
from robustlr.models._causal import Past

# From our names of modules to those of transformers. {} is a layer's number.
NAMES = {
    "words": "embed_tokens",
    "norm": "norm",
    "layers/{}/query": "layers.{}.self_attn.q_proj",
    "layers/{}/key": "layers.{}.self_attn.k_proj",
    "layers/{}/value": "layers.{}.self_attn.v_proj",
    "layers/{}/output": "layers.{}.self_attn.o_proj",
    "layers/{}/attention_norm": "layers.{}.input_layernorm",
    "layers/{}/gate": "layers.{}.mlp.gate_proj",
    "layers/{}/up": "layers.{}.mlp.up_proj",
    "layers/{}/down": "layers.{}.mlp.down_proj",
    "layers/{}/mlp_norm": "layers.{}.post_attention_layernorm",
}


class DecoderLayer(nnx.Module):
    def __init__(self, a: Architecture, *, rngs: nnx.Rngs) -> None:
        self.architecture = a
        attention, mlp = (functools.partial(nnx.Linear, use_bias=b, rngs=rngs) for b in (a.attention_bias, a.mlp_bias))
        self.query, self.key, self.value = (
            attention(a.width, heads * a.head_width) for heads in (a.heads, a.shared_heads, a.shared_heads)
        )
        self.output = attention(a.heads * a.head_width, a.width)
        self.gate, self.up, self.down = mlp(a.width, a.hidden), mlp(a.width, a.hidden), mlp(a.hidden, a.width)
        self.attention_norm, self.mlp_norm = (nnx.RMSNorm(a.width, epsilon=a.norm_epsilon, rngs=rngs) for _ in range(2))

    def __call__(self, x: jax.Array, past: Past, drop: Dropout) -> jax.Array:
        a, h = self.architecture, self.attention_norm(x)
        q, k, v = (project(h).reshape(*x.shape[:2], -1, a.head_width) for project in (self.query, self.key, self.value))
        q, k = _rotated(q, past.places, a.rope_base), _rotated(k, past.places, a.rope_base)
        x += self.output(past.attend(q, k, v, functools.partial(drop, rate=a.attention_dropout)))
        h = self.mlp_norm(x)
        return x + self.down(ACTIVATIONS[a.activation](self.gate(h)) * self.up(h))


class Decoder(nnx.Module):
    def __init__(self, a: Architecture, *, rngs: nnx.Rngs) -> None:
        self.words = nnx.Embed(a.vocabulary, a.width, rngs=rngs)
        self.layers = nnx.List([DecoderLayer(a, rngs=rngs) for _ in range(a.depth)])
        self.norm = nnx.RMSNorm(a.width, epsilon=a.norm_epsilon, rngs=rngs)

    def __call__(self, tokens: Tokens, drop: Dropout, past: Past | None = None) -> jax.Array:
        x, past = self.words(tokens["ids"]), past or Past.within(tokens["mask"])
        for layer in self.layers:
            x = layer(x, past, drop)
        return self.norm(x)


def _rotated(x: jax.Array, places: jax.Array, base: float) -> jax.Array:
    """Rotary positions: entries i and i + width / 2 turn together."""
    first, second = jnp.split(x, 2, axis=-1)
    half = first.shape[-1]
    angles = places[..., None, None] * base ** (-np.arange(half) / half)
    cos, sin = (f(angles).astype(x.dtype) for f in (jnp.cos, jnp.sin))
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

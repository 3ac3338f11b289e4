"""BERT and RoBERTa, up to their last hidden states."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx

from robustlr.models._attention import ACTIVATIONS, Architecture, Dropout, Tokens, attend

# From our names of modules to those of transformers. {} is a layer's number.
NAMES = {
    "words": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "types": "embeddings.token_type_embeddings",
    "norm": "embeddings.LayerNorm",
    "layers/{}/query": "encoder.layer.{}.attention.self.query",
    "layers/{}/key": "encoder.layer.{}.attention.self.key",
    "layers/{}/value": "encoder.layer.{}.attention.self.value",
    "layers/{}/output": "encoder.layer.{}.attention.output.dense",
    "layers/{}/attention_norm": "encoder.layer.{}.attention.output.LayerNorm",
    "layers/{}/up": "encoder.layer.{}.intermediate.dense",
    "layers/{}/down": "encoder.layer.{}.output.dense",
    "layers/{}/mlp_norm": "encoder.layer.{}.output.LayerNorm",
    "pooler": "pooler.dense",
}


def _norm(a: Architecture, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(a.width, epsilon=a.norm_epsilon, use_fast_variance=False, rngs=rngs)


class EncoderLayer(nnx.Module):
    def __init__(self, a: Architecture, *, rngs: nnx.Rngs) -> None:
        self.architecture = a
        self.query, self.key, self.value, self.output = (nnx.Linear(a.width, a.width, rngs=rngs) for _ in range(4))
        self.up, self.down = nnx.Linear(a.width, a.hidden, rngs=rngs), nnx.Linear(a.hidden, a.width, rngs=rngs)
        self.attention_norm, self.mlp_norm = _norm(a, rngs), _norm(a, rngs)

    def __call__(self, x: jax.Array, allowed: jax.Array, drop: Dropout) -> jax.Array:
        a = self.architecture
        q, k, v = (project(x).reshape(*x.shape[:2], a.heads, -1) for project in (self.query, self.key, self.value))
        attended = attend(q, k, v, allowed, functools.partial(drop, rate=a.attention_dropout))
        x = self.attention_norm(x + drop(self.output(attended), a.dropout))
        return self.mlp_norm(x + drop(self.down(ACTIVATIONS[a.activation](self.up(x))), a.dropout))


class Encoder(nnx.Module):
    def __init__(self, a: Architecture, *, rngs: nnx.Rngs) -> None:
        self.architecture = a
        self.words, self.positions, self.types = (
            nnx.Embed(size, a.width, rngs=rngs) for size in (a.vocabulary, a.positions, a.types)
        )
        self.norm = _norm(a, rngs)
        self.layers = nnx.List([EncoderLayer(a, rngs=rngs) for _ in range(a.depth)])

    def __call__(self, tokens: Tokens, drop: Dropout) -> jax.Array:
        a, ids, mask = self.architecture, tokens["ids"], tokens["mask"] > 0
        places = jnp.arange(ids.shape[1])[None]
        if a.family == "roberta":
            counted = ids != a.padding_id
            places = a.padding_id + counted * jnp.cumsum(counted, 1)
        types = jnp.minimum(tokens.get("types", jnp.zeros_like(ids)).astype(jnp.int32), a.types - 1)
        x = drop(self.norm(self.words(ids) + self.types(types) + self.positions(places)), a.dropout)
        for layer in self.layers:
            x = layer(x, mask[:, None], drop)
        return x

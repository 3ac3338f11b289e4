"""BERT, RoBERTa and DistilBERT, up to their last hidden states."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx

from robustlr.models._attention import ACTIVATIONS, Architecture, Dropout, Tokens, attend, layer_norm, learned_places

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
DISTILLED_NAMES = NAMES | {
    "layers/{}/query": "transformer.layer.{}.attention.q_lin",
    "layers/{}/key": "transformer.layer.{}.attention.k_lin",
    "layers/{}/value": "transformer.layer.{}.attention.v_lin",
    "layers/{}/output": "transformer.layer.{}.attention.out_lin",
    "layers/{}/attention_norm": "transformer.layer.{}.sa_layer_norm",
    "layers/{}/up": "transformer.layer.{}.ffn.lin1",
    "layers/{}/down": "transformer.layer.{}.ffn.lin2",
    "layers/{}/mlp_norm": "transformer.layer.{}.output_layer_norm",
}


class EncoderLayer(nnx.Module):
    def __init__(self, a: Architecture, *, rngs: nnx.Rngs) -> None:
        self.architecture = a
        self.query, self.key, self.value, self.output = (nnx.Linear(a.width, a.width, rngs=rngs) for _ in range(4))
        self.up, self.down = nnx.Linear(a.width, a.hidden, rngs=rngs), nnx.Linear(a.hidden, a.width, rngs=rngs)
        self.attention_norm, self.mlp_norm = layer_norm(a, rngs), layer_norm(a, rngs)

    def __call__(self, x: jax.Array, allowed: jax.Array, drop: Dropout) -> jax.Array:
        a = self.architecture
        q, k, v = (project(x).reshape(*x.shape[:2], a.heads, -1) for project in (self.query, self.key, self.value))
        attended = attend(q, k, v, allowed, functools.partial(drop, rate=a.attention_dropout))
        x = self.attention_norm(x + drop(self.output(attended), 0.0 if a.family == "distilbert" else a.dropout))
        return self.mlp_norm(x + drop(self.down(ACTIVATIONS[a.activation](self.up(x))), a.dropout))


class Encoder(nnx.Module):
    def __init__(self, a: Architecture, *, rngs: nnx.Rngs) -> None:
        self.architecture = a
        self.words, self.positions = (nnx.Embed(size, a.width, rngs=rngs) for size in (a.vocabulary, a.positions))
        if a.types:
            self.types = nnx.Embed(a.types, a.width, rngs=rngs)
        self.norm = layer_norm(a, rngs)
        self.layers = nnx.List([EncoderLayer(a, rngs=rngs) for _ in range(a.depth)])

    def __call__(self, tokens: Tokens, drop: Dropout) -> jax.Array:
        a, ids, mask = self.architecture, tokens["ids"], tokens["mask"] > 0
        places = learned_places(mask, a)
        if a.family == "roberta":
            counted = ids != a.padding_id
            places = a.padding_id + counted * jnp.cumsum(counted, 1)
        x = self.words(ids)
        if a.types:
            x += self.types(jnp.minimum(tokens.get("types", jnp.zeros_like(ids)).astype(jnp.int32), a.types - 1))
        x = drop(self.norm(x + self.positions(places)), a.dropout)
        for layer in self.layers:
            x = layer(x, mask[:, None], drop)
        return x

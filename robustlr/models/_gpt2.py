"""GPT-2, up to its last hidden states."""

import functools
import re

import jax
import numpy as np
from flax import nnx

from robustlr.models._attention import ACTIVATIONS, Architecture, Dropout, Tokens, layer_norm, learned_places
from robustlr.models._causal import Past

# transformers has these three side by side in one module, c_attn. We name each as if it were a module inside that one.
ROLES = "query", "key", "value"
# From our names of modules to those of transformers. {} is a layer's number.
NAMES = {
    "words": "wte",
    "positions": "wpe",
    "norm": "ln_f",
    **{f"layers/{{}}/{role}": f"h.{{}}.attn.c_attn.{role}" for role in ROLES},
    "layers/{}/output": "h.{}.attn.c_proj",
    "layers/{}/attention_norm": "h.{}.ln_1",
    "layers/{}/up": "h.{}.mlp.c_fc",
    "layers/{}/down": "h.{}.mlp.c_proj",
    "layers/{}/mlp_norm": "h.{}.ln_2",
}


class DecoderLayer(nnx.Module):
    def __init__(self, a: Architecture, *, rngs: nnx.Rngs) -> None:
        self.architecture = a
        self.query, self.key, self.value, self.output = (nnx.Linear(a.width, a.width, rngs=rngs) for _ in range(4))
        self.up, self.down = nnx.Linear(a.width, a.hidden, rngs=rngs), nnx.Linear(a.hidden, a.width, rngs=rngs)
        self.attention_norm, self.mlp_norm = layer_norm(a, rngs), layer_norm(a, rngs)

    def __call__(self, x: jax.Array, past: Past, drop: Dropout) -> jax.Array:
        a, h = self.architecture, self.attention_norm(x)
        q, k, v = (project(h).reshape(*x.shape[:2], a.heads, -1) for project in (self.query, self.key, self.value))
        x += drop(self.output(past.attend(q, k, v, functools.partial(drop, rate=a.attention_dropout))), a.dropout)
        return x + drop(self.down(ACTIVATIONS[a.activation](self.up(self.mlp_norm(x)))), a.dropout)


class Decoder(nnx.Module):
    def __init__(self, a: Architecture, *, rngs: nnx.Rngs) -> None:
        self.architecture = a
        self.words, self.positions = (nnx.Embed(size, a.width, rngs=rngs) for size in (a.vocabulary, a.positions))
        self.layers = nnx.List([DecoderLayer(a, rngs=rngs) for _ in range(a.depth)])
        self.norm = layer_norm(a, rngs)

    def __call__(self, tokens: Tokens, drop: Dropout, past: Past | None = None) -> jax.Array:
        places = past.places if past else learned_places(tokens["mask"] > 0, self.architecture)
        past = past or Past.within(tokens["mask"])
        x = drop(self.words(tokens["ids"]) + self.positions(places), self.architecture.embedding_dropout)
        for layer in self.layers:
            x = layer(x, past, drop)
        return self.norm(x)


def as_linear_layers(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A checkpoint's tensors with every kernel as `[outputs, inputs]`, and with each c_attn in its three parts."""
    named: dict[str, np.ndarray] = {}
    for name, tensor in tensors.items():
        module, _, kind = name.rpartition(".")
        tensor = tensor.T if module.endswith((".c_attn", ".c_proj", ".c_fc")) else tensor
        if module.endswith(".c_attn") and tensor.ndim:
            parts = zip(ROLES, np.array_split(tensor, len(ROLES)), strict=True)
            named |= {f"{module}.{role}.{kind}": part for role, part in parts}
        else:
            named[name] = tensor
    return named


def whole_module(name: str) -> tuple[str, int, int]:
    """The module of transformers that holds the named one, which part of its outputs that is, and of how many."""
    if fused := re.fullmatch(r"(.*\.c_attn)\.(\w+)", name):
        return fused[1], ROLES.index(fused[2]), len(ROLES)
    return name, 0, 1

"""A text encoder or decoder with a head, and the names that transformers gives its parameters."""

import re

import jax
import jax.numpy as jnp
from flax import nnx

from robustlr.models import _bert, _llama
from robustlr.models._attention import Architecture, Dropout, Tokens
from robustlr.models._sentence import Embedding, pooled

HEADS = "mean", "stock", "language-model", "none"
PREFIXES = {"bert": "bert.", "roberta": "roberta.", "llama": "model."}  # Of the backbone, in a model with a head.

_STOCK_NAMES = {
    "bert": {"head/output": "classifier"},
    "roberta": {"head/hidden": "classifier.dense", "head/output": "classifier.out_proj"},
    "llama": {"head/output": "score"},
}


class Transformer(nnx.Module):
    """What a head may train is under `head/`. BERT's pooler is pretrained, and so is not."""

    def __init__(
        self, a: Architecture, kind: str, outputs: int, *, embedding: Embedding | None = None, rngs: nnx.Rngs
    ) -> None:
        self.architecture, self.kind, self.embedding = a, kind, embedding or Embedding()
        self.backbone = (_llama.Decoder if a.family == "llama" else _bert.Encoder)(a, rngs=rngs)
        head = {}
        if kind == "stock" and a.family == "bert":
            self.pooler = nnx.Linear(a.width, a.width, rngs=rngs)
        if kind == "stock" and a.family == "roberta":
            head["hidden"] = nnx.Linear(a.width, a.width, rngs=rngs)
        if kind in ("mean", "stock"):
            head["output"] = nnx.Linear(a.width, outputs, use_bias=kind == "mean" or a.family != "llama", rngs=rngs)
        if kind == "language-model" and not a.tied:
            self.unembedding = nnx.Linear(a.width, a.vocabulary, use_bias=False, rngs=rngs)
        self.head = nnx.Dict(head)

    def __call__(self, tokens: Tokens, key: jax.Array | None = None) -> jax.Array:
        a, drop = self.architecture, Dropout(key)
        states, mask = self.backbone(tokens, drop), tokens["mask"] > 0
        if self.kind == "language-model":
            return self.backbone.words.attend(states) if a.tied else self.unembedding(states)
        if self.kind != "stock":
            return (
                self.embedding(states, mask)
                if self.kind == "none"
                else self.head["output"](pooled("mean", states, mask))
            )
        if a.family == "llama":
            counted = mask & (tokens["ids"] != a.padding_id) if a.skips_padding_id else mask
            last = jnp.max(counted * jnp.arange(mask.shape[1]), 1)
            return self.head["output"](jnp.take_along_axis(states, last[:, None, None], 1)[:, 0])
        first = states[:, 0]
        hidden = self.pooler(first) if a.family == "bert" else self.head["hidden"](drop(first, a.head_dropout))
        return self.head["output"](drop(jnp.tanh(hidden), a.head_dropout))


def module_name(family: str, path: str, prefix: str) -> str:
    """The name in transformers of the module that holds the parameter at `path`. `prefix` is the backbone's."""
    module = path.rpartition("/")[0].removeprefix("backbone/")
    if outside := (_STOCK_NAMES[family] | {"unembedding": "lm_head"}).get(module):
        return outside
    names = _llama.NAMES if family == "llama" else _bert.NAMES
    return prefix + names[re.sub(r"\d+", "{}", module)].format(*re.findall(r"\d+", module))


def tensor_name(family: str, path: str, prefix: str) -> str:
    return f"{module_name(family, path, prefix)}.{'bias' if path.endswith('/bias') else 'weight'}"

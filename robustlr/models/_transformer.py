"""A text encoder or decoder with a head, and the names that transformers gives its parameters."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from robustlr.models import _bert, _gpt2, _llama
from robustlr.models._attention import Architecture, Dropout, Tokens
from robustlr.models._sentence import Embedding, pooled

HEADS = "mean", "stock", "language-model", "none"


class _Family(NamedTuple):
    backbone: Callable[..., Any]
    prefix: str  # Of the backbone, in a model with a head.
    names: dict[str, str]
    output: str  # These two name the stock head's layers.
    hidden: str | None = None


_FAMILIES = {
    "bert": _Family(_bert.Encoder, "bert.", _bert.NAMES, "classifier"),
    "roberta": _Family(_bert.Encoder, "roberta.", _bert.NAMES, "classifier.out_proj", "classifier.dense"),
    "distilbert": _Family(_bert.Encoder, "distilbert.", _bert.DISTILLED_NAMES, "classifier", "pre_classifier"),
    "llama": _Family(_llama.Decoder, "model.", _llama.NAMES, "score"),
    "gpt2": _Family(_gpt2.Decoder, "transformer.", _gpt2.NAMES, "score"),
}
PREFIXES = {name: family.prefix for name, family in _FAMILIES.items()}


class Transformer(nnx.Module):
    """What a head may train is under `head/`. BERT's pooler is pretrained, and so is not."""

    def __init__(
        self, a: Architecture, kind: str, outputs: int, *, embedding: Embedding | None = None, rngs: nnx.Rngs
    ) -> None:
        self.architecture, self.kind, self.embedding = a, kind, embedding or Embedding()
        self.backbone = _FAMILIES[a.family].backbone(a, rngs=rngs)
        head = {}
        if kind == "stock" and a.family == "bert":
            self.pooler = nnx.Linear(a.width, a.width, rngs=rngs)
        if kind == "stock" and _FAMILIES[a.family].hidden:
            head["hidden"] = nnx.Linear(a.width, a.width, rngs=rngs)
        if kind in ("mean", "stock"):
            head["output"] = nnx.Linear(a.width, outputs, use_bias=kind == "mean" or not a.is_decoder, rngs=rngs)
        if kind == "language-model" and not a.tied:
            self.unembedding = nnx.Linear(a.width, a.vocabulary, use_bias=False, rngs=rngs)
        self.head = nnx.Dict(head)

    def __call__(self, tokens: Tokens, key: jax.Array | None = None) -> jax.Array:
        a, drop = self.architecture, Dropout(key)
        states, mask = self.backbone(tokens, drop), tokens["mask"] > 0
        if self.kind == "language-model":
            return self.vocabulary_logits(states)
        if self.kind != "stock":
            return (
                self.embedding(states, mask)
                if self.kind == "none"
                else self.head["output"](pooled("mean", states, mask))
            )
        if a.is_decoder:
            counted = mask & (tokens["ids"] != a.padding_id) if a.skips_padding_id else mask
            last = jnp.max(counted * jnp.arange(mask.shape[1]), 1)
            return self.head["output"](jnp.take_along_axis(states, last[:, None, None], 1)[:, 0])
        first = states[:, 0]
        if a.family == "distilbert":
            return self.head["output"](drop(jax.nn.relu(self.head["hidden"](first)), a.head_dropout))
        hidden = self.pooler(first) if a.family == "bert" else self.head["hidden"](drop(first, a.head_dropout))
        return self.head["output"](drop(jnp.tanh(hidden), a.head_dropout))

    def vocabulary_logits(self, states: jax.Array) -> jax.Array:
        return self.backbone.words.attend(states) if self.architecture.tied else self.unembedding(states)


def module_name(family: str, path: str, prefix: str) -> str:
    """The name in transformers of the module that holds the parameter at `path`. `prefix` is the backbone's."""
    module, own = path.rpartition("/")[0].removeprefix("backbone/"), _FAMILIES[family]
    if outside := {"head/output": own.output, "head/hidden": own.hidden, "unembedding": "lm_head"}.get(module):
        return outside
    return prefix + own.names[re.sub(r"\d+", "{}", module)].format(*re.findall(r"\d+", module))


def tensor_name(family: str, path: str, prefix: str) -> str:
    return f"{module_name(family, path, prefix)}.{'bias' if path.endswith('/bias') else 'weight'}"

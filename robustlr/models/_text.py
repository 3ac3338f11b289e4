"""Pretrained text models, as pure functions with their tokenizers."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from robustlr._checks import check_choice, check_integer
from robustlr._tree import PyTree, named_leaves, replace_leaves
from robustlr.models._architectures import read_architecture
from robustlr.models._attention import Architecture, Dropout, Tokens
from robustlr.models._hub import read_weights
from robustlr.models._tokenizer import Tokenizer
from robustlr.models._transformer import HEADS, PREFIXES, Transformer, tensor_name
from robustlr.weights._factored import factored

_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
_HEAD_DEVIATION = 0.02


@dataclasses.dataclass(frozen=True)
class TextModel:
    """A BERT, RoBERTa or Llama-style model. Calling it on a list of texts, and perhaps their pairs, gives its outputs.

    Attributes:
        params: An NNX state, with paths such as `backbone/layers/0/query/kernel` and `head/output/bias`.
        graphdef: With `params`, for `nnx.merge`.
        source: The backbone's Hugging Face id or folder.
        head: As given to `load_text_model`.
        classes: The name of each logit, for the heads that classify.
        max_tokens: Longer texts are cut.
    """

    params: PyTree = dataclasses.field(repr=False)
    graphdef: Any = dataclasses.field(repr=False)
    source: str
    head: str
    classes: tuple[str, ...]
    max_tokens: int
    _architecture: Architecture = dataclasses.field(repr=False)
    _tokenizer: Tokenizer = dataclasses.field(repr=False)

    def __call__(self, texts: Sequence[str], pairs: Sequence[str] | None = None) -> jax.Array:
        return self._compiled(self.params, self.tokenize(texts, pairs))

    def tokenize(self, texts: Sequence[str], pairs: Sequence[str] | None = None) -> dict[str, np.ndarray]:
        """`ids`, `mask` and `types`, each `[texts, longest]` and padded on the right. Longer texts are cut.

        A decoder reads a pair's second text as the continuation of the first, and `types` is 1 on its tokens.
        """
        return self._tokenizer(texts, pairs, self.max_tokens)

    def apply(self, params: PyTree, tokens: Tokens, key: jax.Array | None = None) -> jax.Array:
        """The outputs, for plain or structured `params`. With a key, the model's own dropout is on."""
        return factored(self._apply_dense)(params, tokens, key)

    def _apply_dense(self, params: PyTree, tokens: Tokens, key: jax.Array | None) -> jax.Array:
        return nnx.merge(self.graphdef, params, copy=True)(tokens, key)

    def hidden_states(self, params: PyTree, tokens: Tokens) -> jax.Array:
        """The backbone's last states, `[texts, tokens, width]`."""
        backbone = factored(lambda params: nnx.merge(self.graphdef, params, copy=True).backbone(tokens, Dropout(None)))
        return backbone(params)

    @functools.cached_property
    def _compiled(self) -> Any:
        return jax.jit(self.apply)


def load_text_model(
    key: jax.Array,
    source: str | os.PathLike[str],
    *,
    head: str = "mean",
    classes: int | Sequence[str] = 2,
    max_tokens: int = 128,
) -> TextModel:
    """Reads a checkpoint of transformers, in float32, from config.json, tokenizer.json and safetensors files.

    Args:
        key: A random key, for a new head.
        source: A Hugging Face id or a folder.
        head: `"mean"` is a linear layer, at first zero, on the mean of the tokens' states; `"none"` gives that mean.
            `"stock"` is transformers' own for sequence classification, new unless the checkpoint has one that fits.
            `"language-model"` gives a decoder's logits for the next token, `[texts, tokens, vocabulary]`.
        classes: Their number or their names.
        max_tokens: Where to cut texts, if the model's own limit is not lower.
    """
    check_choice("head", head, HEADS)
    if isinstance(classes, str) or not isinstance(classes, Sequence):
        check_integer("classes", classes)
        classes = [str(number) for number in range(classes)]  # type: ignore[arg-type]
    source = os.fspath(source)
    a = read_architecture(source)
    if head == "language-model" and a.family != "llama":
        raise ValueError(f"model {source!r} is an encoder, and cannot predict the next token. Use a Llama-style one.")
    tokenizer, tensors = Tokenizer(source, a), read_weights(source)
    for old, new in _OLD_NAMES.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    prefix = PREFIXES[a.family] if any(name.startswith(PREFIXES[a.family]) for name in tensors) else ""
    graphdef, shapes = nnx.split(nnx.eval_shape(lambda: Transformer(a, head, len(classes), rngs=nnx.Rngs(0))))

    values: dict[str, Any] = {}
    for index, (path, leaf) in enumerate(named_leaves(shapes).items()):
        name, in_head = tensor_name(a.family, path, prefix), path.startswith("head/")
        tensor = None if in_head and head == "mean" else tensors.pop(name, None)
        tensor = tensor.T if tensor is not None and path.endswith("/kernel") else tensor
        if tensor is not None and tensor.shape == leaf.shape:
            values[path] = jnp.asarray(tensor, jnp.float32)
        elif in_head:
            deviation = _HEAD_DEVIATION if head == "stock" and path.endswith("/kernel") else 0.0
            values[path] = deviation * jax.random.normal(jax.random.fold_in(key, index), leaf.shape, jnp.float32)
        else:
            found = "it is missing" if tensor is None else f"got {tensor.shape}"
            remedy = " Use the head 'mean'." if path.startswith("pooler") else ""
            raise ValueError(f"model {source!r} needs the tensor {name} with {leaf.shape}; {found}.{remedy}")
    names = tuple(map(str, classes)) if head in ("mean", "stock") else ()
    return TextModel(replace_leaves(shapes, values), graphdef, source, head, names, max_tokens, a, tokenizer)

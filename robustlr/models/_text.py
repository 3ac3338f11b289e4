"""Pretrained text models, as pure functions with their tokenizers."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from robustlr._checks import check_choice, check_integer, check_number
from robustlr._compile import jit
from robustlr._tree import PyTree
from robustlr.data import numbered
from robustlr.models._architectures import checked_architecture
from robustlr.models._attention import Architecture, Dropout, Tokens
from robustlr.models._generation import continuations
from robustlr.models._gpt2 import as_linear_layers
from robustlr.models._heads import Names, Rows, fits, kept_rows, warn
from robustlr.models._hub import has_file, read_json, read_shapes, read_weights, weight_files
from robustlr.models._sentence import Embedding, read_embedding
from robustlr.models._settings import READER_VERSION, file_of, well_formed
from robustlr.models._size import check_parameters
from robustlr.models._text_files import TextFiles
from robustlr.models._text_weights import (
    Tensors,
    check_last_layer,
    check_nothing_left,
    fill,
    has_classifier,
    settle_tying,
    trained_classes,
)
from robustlr.models._tokenizer import Tokenizer
from robustlr.models._tokenizer_files import DEFINITION, SETTINGS, read_definition, read_settings
from robustlr.models._transformer import HEADS, Transformer
from robustlr.weights import factored

_USUAL_MOST_TOKENS = 2048  # Attention's memory grows with the square.


@dataclasses.dataclass(frozen=True)
class TextModel:
    """A pretrained encoder or decoder. Calling it on a list of texts, and perhaps their pairs, gives its outputs.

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
    parse_architecture: Architecture = dataclasses.field(repr=False)
    _tokenizer: Tokenizer = dataclasses.field(repr=False)
    _files: TextFiles = dataclasses.field(repr=False)
    _reading: int = dataclasses.field(repr=False)
    _pretrained: PyTree = dataclasses.field(default=None, repr=False)  # What `source` holds, if it was read.

    def __call__(self, texts: Sequence[str], pairs: Sequence[str] | None = None) -> jax.Array:
        return self._compiled(self.params, self.tokenize(texts, pairs))

    def tokenize(
        self, texts: Sequence[str], pairs: Sequence[str] | None = None, *, end: bool = False
    ) -> dict[str, np.ndarray]:
        """`ids`, `mask` and `types`, each `[texts, longest]` and padded on the right. Longer texts are cut.

        A decoder reads a pair's second text as the continuation of the first, and `types` is 1 on its tokens. With
        `end`, its texts finish with the checkpoint's end token, unless they are cut. Train on that, so that it learns
        to stop.
        """
        return self._tokenizer(texts, pairs, self.max_tokens, end)

    def apply(self, params: PyTree, tokens: Tokens, key: jax.Array | None = None) -> jax.Array:
        """The outputs, for plain or structured `params`. With a key, the model's own dropout is on."""
        return factored(self._apply_dense)(params, tokens, key)

    def _apply_dense(self, params: PyTree, tokens: Tokens, key: jax.Array | None) -> jax.Array:
        return nnx.merge(self.graphdef, params, copy=True)(tokens, key)

    def hidden_states(self, params: PyTree, tokens: Tokens) -> jax.Array:
        """The backbone's last states, `[texts, tokens, width]`."""
        backbone = factored(lambda params: nnx.merge(self.graphdef, params, copy=True).backbone(tokens, Dropout(None)))
        return backbone(params)

    def generate(
        self, prompts: Sequence[str], *, tokens: int = 32, key: jax.Array | None = None, temperature: float = 1.0
    ) -> list[str]:
        """The text that follows each prompt, for the head `"language-model"`. `params` may be structured.

        Args:
            prompts: One that is past `max_tokens`, or leaves the model too few positions, loses its start.
            tokens: The most tokens to write. A text stops earlier at the checkpoint's end token.
            key: With a random key each token is drawn. Without one it is the likeliest.
            temperature: Divides the logits before a draw.
        """
        a = self.parse_architecture
        if self.head != "language-model":
            raise ValueError(f"generate needs a decoder with the head 'language-model'; this model has {self.head!r}.")
        check_integer("tokens", tokens)
        check_number("temperature", temperature, positive=True)
        if tokens >= a.most_tokens:
            raise ValueError(f"tokens must be below the model's {a.most_tokens:,} positions, got {tokens:,}.")
        rows = self._tokenizer.prompts(prompts, min(self.max_tokens, a.most_tokens - tokens))
        written = continuations(
            key,
            self.graphdef,
            self.params,
            a,
            rows,
            tokens=int(tokens),
            temperature=temperature,
            ends=self._tokenizer.ends,
        )
        return [self._tokenizer.continuation(row, ids) for row, ids in zip(rows, written, strict=True)]

    def files(self) -> dict[str, bytes]:
        """The configuration and the tokenizer by their files' names: with `params`, all that the model needs."""
        return self._files.encode(self.parse_architecture)

    @functools.cached_property
    def _compiled(self) -> Any:
        return jit(self.apply)


def load_text_model(
    key: jax.Array,
    source: str | os.PathLike[str],
    *,
    head: str | None = None,
    classes: int | Sequence[str] | None = None,
    max_tokens: int | None = None,
) -> TextModel:
    """Reads a checkpoint of transformers, in float32, from config.json, its tokenizer and safetensors files.

    Args:
        key: A random key, for a new head.
        source: A Hugging Face id or a folder.
        head: `"mean"` is a linear layer, at first zero, on the mean of the tokens' states. `"none"` gives that mean,
            or the embedding of a checkpoint of sentence-transformers. `"stock"` is transformers' own for sequence
            classification, in which each class keeps the weights that the checkpoint has under its name.
            `"language-model"` gives a decoder's logits for the next token, `[texts, tokens, vocabulary]`. The default
            is `"stock"` if the checkpoint has a trained classifier for these classes, and otherwise `"mean"`.
        classes: Their number or their names. By default those of that classifier, or 2.
        max_tokens: Where to cut texts, if the model has positions for that many. By default at the checkpoint's own
            limit, up to 2048.

    Raises:
        ValueError: For a setting that we do not compute, a tensor that is missing or has no place, or a model that is
            too large.
    """
    if classes is not None and (isinstance(classes, str) or not isinstance(classes, Sequence)):
        check_integer("classes", classes)
        classes = int(classes)  # type: ignore[arg-type]
    elif classes is not None:
        classes = tuple(map(str, classes))
    source = os.fspath(source)
    head = default_head(source, classes) if head is None else head
    return read_text_model(key, source, head=head, classes=classes, max_tokens=max_tokens, reading=READER_VERSION)


def default_head(source: str, classes: int | Sequence[str] | None) -> str:
    """The checkpoint's trained classifier, if it has one for these classes."""
    _check_not_an_adapter(source)
    own = classes_of(source)
    if isinstance(classes, int):
        return "stock" if classes == len(own) else "mean"
    return "stock" if own and (classes is None or fits(own, classes)) else "mean"


def classes_of(source: str) -> Names:
    """Those of the checkpoint's trained classifier, if it has one."""
    config = read_json(source, "config.json")
    family = checked_architecture(source, config, READER_VERSION).family
    return trained_classes(source, config, family, read_shapes(source, *weight_files(source)))


def read_text_model(
    key: jax.Array,
    source: str,
    *,
    head: str,
    classes: int | Sequence[str] | None,
    max_tokens: int | None,
    reading: int,
    adapter: str | None = None,
) -> TextModel:
    """`load_text_model` at any `reading`.

    Under an `adapter`, that folder's tokenizer and pooling come first. It brings its own head unless `classes` is None.
    """
    if reading > 1 and adapter is None:
        _check_not_an_adapter(source)
    config = read_json(source, "config.json")
    a = checked_architecture(source, config, reading)
    _check_head(source, a, head)
    if isinstance(classes, int):
        check_parameters(source, classes * a.width)

    def holder(filename: str) -> str:
        return adapter if adapter and reading > 1 and has_file(adapter, filename) else source

    embedding = read_embedding(holder("modules.json")) if head == "none" and reading > 1 else Embedding()
    owner = holder(DEFINITION)
    with well_formed(file_of(owner, SETTINGS)):
        settings = read_settings(owner) if reading > 1 else {}
        files = TextFiles(config, read_definition(owner, settings, a.family), settings, embedding)
    tokenizer = files.tokenizer(owner, a, reading)
    tensors = as_linear_layers(read_weights(source)) if a.family == "gpt2" else read_weights(source)
    check_last_layer(source, a, tensors)
    if reading > 1:
        a = settle_tying(a, tensors)
    names: Names
    if head not in ("mean", "stock"):
        names, rows = (), None
    elif adapter and classes is not None:
        names, rows = _named(classes), None
    else:
        names, rows = _classifier(source, config, a.family, tensors, head, classes, reading)
    model = _unfilled(source, a, files, tokenizer, head, names, max_tokens, reading)
    params = fill(key, source, a.family, model.params, tensors, head, rows)
    if reading > 1:
        check_nothing_left(source, tensors, head, a.tied)
    return dataclasses.replace(model, params=params, _pretrained=params)


def text_model_from_files(
    files: Mapping[str, bytes],
    *,
    head: str,
    classes: int | Sequence[str],
    max_tokens: int | None,
    reading: int,
    source: str = "stored",
) -> TextModel:
    """The model that gave these `TextModel.files`, with only the shapes of its `params`. Nothing else is read.

    `head`, `classes`, `max_tokens` and `reading` are as it had them. `source` only names it.
    """
    contents = TextFiles.decode(source, files)
    a = checked_architecture(source, contents.config, reading)
    _check_head(source, a, head)
    names = _named(classes) if head in ("mean", "stock") else ()
    return _unfilled(source, a, contents, contents.tokenizer(source, a, reading), head, names, max_tokens, reading)


def _unfilled(
    source: str,
    a: Architecture,
    files: TextFiles,
    tokenizer: Tokenizer,
    head: str,
    classes: Names,
    max_tokens: int | None,
    reading: int,
) -> TextModel:
    module = nnx.eval_shape(lambda: Transformer(a, head, len(classes), embedding=files.embedding, rngs=nnx.Rngs(0)))
    graphdef, shapes = nnx.split(module)
    max_tokens = min(tokenizer.most_tokens, _USUAL_MOST_TOKENS) if max_tokens is None else max_tokens
    return TextModel(shapes, graphdef, source, head, classes, max_tokens, a, tokenizer, files, reading)


def _check_head(source: str, a: Architecture, head: str) -> None:
    check_choice("head", head, HEADS)
    if head == "language-model" and not a.is_decoder:
        raise ValueError(f"model {source!r} is an encoder, and cannot predict the next token. Use GPT-2 or a Llama.")


def _classifier(
    source: str,
    config: dict[str, Any],
    family: str,
    tensors: Tensors,
    head: str,
    classes: int | Sequence[str] | None,
    reading: int,
) -> tuple[Names, Rows | None]:
    """The classes' names, and the rows to keep of a trained classifier."""
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    own = trained_classes(source, config if reading > 1 else {}, family, shapes)
    if head == "mean" or not own:
        if reading > 1 and has_classifier(tensors):
            remedy = "The head 'stock' keeps it." if own else "It is not one for sequence classification."
            warn(f"model {source!r} has a trained classifier, and gets a new one. {remedy}")
        return _named(2 if classes is None else classes), None
    if classes is None or classes == len(own):
        return own, list(range(len(own)))
    names = _named(classes)
    if reading == 1:  # By place, whatever the names.
        return names, list(range(len(own))) if len(names) == len(own) else [None] * len(names)
    return names, kept_rows(source, own, classes)


def _named(classes: int | Sequence[str]) -> Names:
    return numbered(classes) if isinstance(classes, int) else tuple(classes)


def _check_not_an_adapter(source: str) -> None:
    if has_file(source, "adapter_config.json"):
        raise ValueError(
            f"model {source!r} holds a PEFT adapter. Read it with robustlr.models.load_adapter, or merge it into its "
            "base model."
        )

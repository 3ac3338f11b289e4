"""A text model as a `Network` on packed tokens, and the ways from text to those."""

import json
import re
import sys
from collections.abc import Sequence

import jax
import numpy as np

from robustlr._tree import PyTree
from robustlr.data import pack, unpack
from robustlr.models._network import Network
from robustlr.models._text import TextModel
from robustlr.models._tokenizer_files import DEFINITION

# The tokenizer's memory grows with a text's length, so a long one is cut before a space that follows a word.
_PIECE = re.compile(r".{50000}.*?\S(?= \S)|.+", re.DOTALL)


def text_network(model: TextModel) -> Network:
    """Its inputs are `[texts, length]` as `data.pack` makes them, at any length. In training its dropout is on."""

    def call(params: PyTree, x: jax.Array, key: jax.Array | None = None) -> jax.Array:
        return model._apply_dense(params, unpack(x, model.parse_architecture.padding_id), key)

    return Network(
        model.params,
        {},
        train=lambda params, state, x, key: (call(params, x, key), state),
        steady=lambda params, state, x, key: (call(params, x), state),
        infer=lambda params, state, x: call(params, x),
    )


def packed_texts(model: TextModel, texts: Sequence[str], pairs: Sequence[str] | None = None) -> np.ndarray:
    """The inputs of `text_network` for these texts."""
    return pack(model.tokenize(texts, pairs))


def token_windows(model: TextModel, text: str) -> np.ndarray:
    """Running text as `[windows, max_tokens]` ids, with no padding or overlap. What fills no window is left out.

    If the tokenizer opens every text with a token, each window has it.
    """
    empty = model.tokenize([""])
    added = empty["ids"][empty["mask"] > 0][:1].tolist()
    pieces = [np.array(model._tokenizer.prompts([piece], sys.maxsize)[0], np.int32) for piece in _PIECE.findall(text)]
    opening = np.array(added if pieces[0][:1].tolist() == added else [], np.int32)
    ids, room = np.concatenate([piece[len(opening) :] for piece in pieces]), model.max_tokens - len(opening)
    windows = ids[: len(ids) - len(ids) % room].reshape(-1, room)
    return np.hstack([np.tile(opening, (len(windows), 1)), windows])


def share_tokens(model: TextModel, other: TextModel) -> bool:
    """Whether an id means the same to both."""
    first, second = (json.loads(each.files()[DEFINITION])["model"]["vocab"] for each in (model, other))
    return bool(first == second)

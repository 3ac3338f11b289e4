"""Tokenised texts as one array of int32, so that text is an input like any other."""

from collections.abc import Mapping
from typing import Any

import numpy as np

PADDING = -1
_SECOND = 2**30  # Added to the id of a token whose type is 1, as in the second text of a pair.


def pack(tokens: Mapping[str, Any]) -> Any:
    """`[texts, length]` of int32, from a tokenizer's `ids`, `mask` and `types`. They may be traced."""
    ids, mask, types = (tokens[name].astype(np.int32) for name in ("ids", "mask", "types"))
    return mask * (ids + _SECOND * types - PADDING) + PADDING


def unpack(x: Any, padding_id: int = 0) -> dict[str, Any]:
    """The `ids`, `mask` and `types` that `pack` took, with `padding_id` as the id of padding. `x` may be traced."""
    mask, types = (x > PADDING).astype(np.int32), (x >= _SECOND).astype(np.int32)
    return {"ids": mask * (x - _SECOND * types - padding_id) + padding_id, "mask": mask, "types": types}


def is_text(x: Any) -> bool:
    """Whether these inputs are packed tokens. All others are bytes or floats."""
    return bool(x.dtype == np.int32)


def text_lengths(x: np.ndarray) -> np.ndarray:
    """The tokens of each packed text. Padding is on the right."""
    return np.count_nonzero(x != PADDING, axis=-1)

"""Turns text into padded arrays of tokens."""

import json
from collections.abc import Sequence

import numpy as np
import tokenizers

from robustlr._checks import check_integer
from robustlr.models._attention import Architecture
from robustlr.models._hub import read_json

_AT_ONCE = 10_000  # The library's encodings are large.


class Tokenizer:
    def __init__(self, source: str, architecture: Architecture) -> None:
        description = json.dumps(read_json(source, "tokenizer.json"))
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(description)
        except Exception as error:  # The library raises plain Exception.
            raise ValueError(f"The tokenizer.json of model {source!r} is damaged: {error}.") from None
        self._tokenizer.no_padding()
        self._architecture = architecture

    def __call__(self, texts: Sequence[str], pairs: Sequence[str] | None, max_tokens: int) -> dict[str, np.ndarray]:
        a = self._architecture
        check_integer("max_tokens", max_tokens, low=self._tokenizer.num_special_tokens_to_add(pairs is not None) + 2)
        for name, column in (("texts", texts), ("pairs", texts if pairs is None else pairs)):
            if isinstance(column, str) or len(column) != len(texts) or not all(isinstance(t, str) for t in column):
                raise TypeError(f"{name} must be a list of strings, one for each example; got {column!r:.60}.")
        if not len(texts):
            raise ValueError("texts must hold at least one text.")
        limit = min(max_tokens, a.most_tokens)
        self._tokenizer.enable_truncation(limit)
        ids = np.full((len(texts), limit), a.padding_id, np.int32)
        mask, types = np.zeros_like(ids, np.int8), np.zeros_like(ids, np.int8)
        for start in range(0, len(texts), _AT_ONCE):
            part = slice(start, start + _AT_ONCE)
            encoded = self._encode(list(texts[part]), None if pairs is None else list(pairs[part]), limit)
            for row, (numbers, kinds) in enumerate(encoded, start):
                ids[row, : len(numbers)], types[row, : len(numbers)], mask[row, : len(numbers)] = numbers, kinds, 1
        width = max(int(mask.sum(1).max(initial=0)), 1)
        return {"ids": ids[:, :width].copy(), "mask": mask[:, :width].copy(), "types": types[:, :width].copy()}

    def _encode(self, texts: list[str], pairs: list[str] | None, limit: int) -> list[tuple[list[int], list[int]]]:
        encode = self._tokenizer.encode_batch_fast
        if pairs is None or self._architecture.family != "llama":
            return [
                (e.ids, e.type_ids) for e in encode(texts if pairs is None else list(zip(texts, pairs, strict=True)))
            ]
        # A decoder reads the second text as the first's continuation, so it is the first's start that gives way.
        self._tokenizer.no_truncation()
        spaced = [f" {b}" if a[-1:].strip() and b[:1].strip() else b for a, b in zip(texts, pairs, strict=True)]
        joined = []
        for first, second in zip(encode(texts), encode(spaced, add_special_tokens=False), strict=True):
            ending = second.ids[: limit - min(len(first.ids), limit // 2)]
            context = first.ids[max(len(first.ids) + len(ending) - limit, 0) :]
            joined.append((context + ending, [0] * len(context) + [1] * len(ending)))
        return joined

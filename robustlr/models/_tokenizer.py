"""Turns text into padded arrays of tokens."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers

from robustlr._checks import check_integer
from robustlr.models._attention import Architecture
from robustlr.models._sentence import Embedding
from robustlr.models._settings import file_of, well_formed
from robustlr.models._tokenizer_files import SETTINGS, apply_settings, parse_tokenizer, token_text

Row = tuple[list[int], list[int]]  # Ids and types.

_AT_ONCE = 10_000  # The library's encodings are large.
# How Unicode's names of characters begin, in the scripts that put no spaces between words.
_UNSPACED = "CJK", "IDEOGRAPHIC", "FULLWIDTH", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN"


class Tokenizer:
    """That of `source`, for a model with this architecture and config.json. `most_tokens` is the model's own limit.

    `definition` is the text of its tokenizer.json, and `settings` are those of the files beside that.
    """

    def __init__(
        self,
        source: str,
        definition: str,
        settings: dict[str, Any],
        architecture: Architecture,
        config: dict[str, Any],
        embedding: Embedding,
        reading: int,
    ) -> None:
        self._source, self._architecture, self._reading = source, architecture, reading
        self._tokenizer, self._prompt = parse_tokenizer(source, definition), embedding.prompt
        self._tokenizer.no_padding()
        self._side, self._typed = "right", True
        self._end: int | None = None
        self.most_tokens = architecture.most_tokens
        if reading > 1:
            with well_formed(file_of(source, SETTINGS)):
                self._configure(settings, config, embedding)
        self._markers = tuple(t.content for t in self._tokenizer.get_added_tokens_decoder().values() if t.special)
        listed = config.get("eos_token_id")
        self.ends = {n for n in (self._end, *(listed if isinstance(listed, list) else [listed])) if isinstance(n, int)}

    def _configure(self, settings: dict[str, Any], config: dict[str, Any], embedding: Embedding) -> None:
        tokenizer, family = self._tokenizer, self._architecture.family
        apply_settings(self._source, tokenizer, settings, family)
        if embedding.lowercase:
            steps = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
            tokenizer.normalizer = tokenizers.normalizers.Sequence([tokenizers.normalizers.Lowercase(), *steps])
        self._side = settings.get("truncation_side") or (tokenizer.truncation or {}).get("direction", "right")
        self._typed = "token_type_ids" in settings.get("model_input_names", ["token_type_ids"])
        stated = embedding.most_tokens or settings.get("model_max_length") or settings.get("max_len")
        self.most_tokens = int(min(self.most_tokens, stated or self.most_tokens))
        if settings.get("eos_token"):
            self._end = tokenizer.token_to_id(token_text(settings["eos_token"]))
        elif (ends := config.get("eos_token_id")) not in (None, []):
            self._end = ends[0] if isinstance(ends, list) else ends

    def __call__(
        self, texts: Sequence[str], pairs: Sequence[str] | None, max_tokens: int, end: bool = False
    ) -> dict[str, np.ndarray]:
        a = self._architecture
        check_integer("max_tokens", max_tokens, low=self._tokenizer.num_special_tokens_to_add(pairs is not None) + 2)
        _check_texts("texts", texts, len(texts))
        if pairs is not None:
            _check_texts("pairs", pairs, len(texts))
        if end and not a.is_decoder:
            raise ValueError(f"end is for decoders, and model {self._source!r} is an encoder. Leave it out.")
        limit, parts = min(max_tokens, a.most_tokens), []
        for start in range(0, len(texts), _AT_ONCE):
            part = slice(start, start + _AT_ONCE)
            firsts = [self._prompt + text for text in texts[part]]
            rows = self._encode(firsts, None if pairs is None else list(pairs[part]), limit, end)
            parts += [np.array(row, np.int32) for row in rows]
        ids = np.full((len(texts), max(1, *(row.shape[1] for row in parts))), a.padding_id, np.int32)
        mask, types = np.zeros_like(ids, np.int8), np.zeros_like(ids, np.int8)
        for index, (numbers, kinds) in enumerate(parts):
            ids[index, : len(numbers)], types[index, : len(kinds)], mask[index, : len(kinds)] = numbers, kinds, 1
        self._check_known(ids.max())
        return {"ids": ids, "mask": mask, "types": types}

    def prompts(self, texts: Sequence[str], limit: int) -> list[list[int]]:
        """Ids to be continued, so without a closing token. A long text loses its start, but not its opening token."""
        _check_texts("prompts", texts, len(texts))
        self._tokenizer.no_truncation()
        rows = []
        for encoding in self._tokenizer.encode_batch(list(texts)):
            ids, written = encoding.ids, [n for n, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
            opening, context = (ids[: written[0]], ids[written[0] : written[-1] + 1]) if written else (ids[:1], [])
            row = (opening + _cut(context, [], max(limit - len(opening), 1))[0])[-limit:]
            if not (row := row or self._ended([])):  # What follows the end of a text is the start of another.
                raise ValueError(f"prompts must not be empty, as model {self._source!r} has no token to start from.")
            self._check_known(max(row))
            rows.append(row)
        return rows

    def continuation(self, prompt: list[int], ids: list[int]) -> str:
        """The text that `ids` add. Decoded alone, they could lose the space before their first word."""
        before, whole = self._tokenizer.decode_batch([prompt, prompt + ids])
        return whole[len(before) :] if whole.startswith(before) else self._tokenizer.decode(ids)

    def _check_known(self, largest: int) -> None:
        if largest >= (count := self._architecture.vocabulary):
            raise ValueError(
                f"The tokenizer of model {self._source!r} gives ids past the model's {count:,} embeddings. "
                "Use the tokenizer that the model was trained with."
            )

    def _encode(self, texts: list[str], pairs: list[str] | None, limit: int, end: bool) -> list[Row]:
        if pairs is not None and self._architecture.is_decoder:
            self._tokenizer.no_truncation()
            return self._apart(texts, pairs, limit) if self._reading == 1 else self._together(texts, pairs, limit, end)
        self._tokenizer.enable_truncation(limit, direction=self._side)
        encodings = self._tokenizer.encode_batch_fast(texts if pairs is None else list(zip(texts, pairs, strict=True)))
        # A text that fills the limit gets no end token, as it may have been cut.
        rows = [(self._ended(e.ids)[:limit] if end else e.ids, e.type_ids) for e in encodings]
        return [(ids, kinds if self._typed and not end else [0] * len(ids)) for ids, kinds in rows]

    def _together(self, prompts: list[str], completions: list[str], limit: int, end: bool) -> list[Row]:
        """Each pair as one text. A token that reaches past the prompt belongs to the completion."""
        wholes = [a + " " * self._needs_space(a, b) + b for a, b in zip(prompts, completions, strict=True)]
        rows = []
        for prompt, encoding in zip(prompts, self._tokenizer.encode_batch(wholes), strict=True):
            ids, offsets = encoding.ids, encoding.offsets
            written = [place for place, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
            first, last = (written[0], written[-1] + 1) if written else (len(ids), len(ids))
            split = next((place for place in written if offsets[place][1] > len(prompt)), last)
            if not first and split and self._tokenizer.id_to_token(ids[0]) in self._markers:
                first = 1  # The prompt spells out its own opening token.
            opening, context, completion, closing = ids[:first], ids[first:split], ids[split:last], ids[last:]
            if end:
                completion, closing = self._ended(completion + closing), []
            context, completion = _cut(context, completion, limit - len(opening) - len(closing))
            types = [0] * len(opening + context) + [1] * len(completion) + [0] * len(closing)
            rows.append((opening + context + completion + closing, types))
        return rows

    def _apart(self, prompts: list[str], completions: list[str], limit: int) -> list[Row]:
        """What the adapters of reading 1 were trained on."""
        spaced = [f" {b}" if a[-1:].strip() and b[:1].strip() else b for a, b in zip(prompts, completions, strict=True)]
        encode = self._tokenizer.encode_batch_fast
        encoded = zip(encode(prompts), encode(spaced, add_special_tokens=False), strict=True)
        cut = (_cut(first.ids, second.ids, limit) for first, second in encoded)
        return [(context + ending, [0] * len(context) + [1] * len(ending)) for context, ending in cut]

    def _ended(self, ids: list[int]) -> list[int]:
        return ids if self._end is None or ids[-1:] == [self._end] else [*ids, self._end]

    def _needs_space(self, prompt: str, completion: str) -> bool:
        if not (prompt[-1:].strip() and completion[:1].strip()):
            return False
        unspaced = any(unicodedata.name(letter, "").startswith(_UNSPACED) for letter in (prompt[-1], completion[0]))
        return not (unspaced or prompt.endswith(self._markers) or completion.startswith(self._markers))


def _check_texts(name: str, texts: Sequence[str], count: int) -> None:
    if isinstance(texts, str) or len(texts) != count or not all(isinstance(text, str) for text in texts):
        raise TypeError(f"{name} must be a list of strings, one for each example; got {texts!r:.60}.")
    if not count:
        raise ValueError(f"{name} must hold at least one text.")


def _cut(context: list[int], completion: list[int], room: int) -> tuple[list[int], list[int]]:
    """The context loses its start, down to half of the room; only then does the completion lose its end."""
    completion = completion[: room - min(len(context), room // 2)]
    return context[max(len(context) + len(completion) - room, 0) :], completion

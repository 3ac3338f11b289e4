"""Continues texts with a decoder, a token at a time."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from robustlr._tree import PyTree
from robustlr.models._attention import Architecture, Dropout
from robustlr.models._causal import Cache, CachedPast
from robustlr.weights import factored

_AT_ONCE = 16  # Prompts. The cache grows with them.
_NARROWEST = 16


def continuations(
    key: jax.Array | None,
    graphdef: Any,
    params: PyTree,
    a: Architecture,
    prompts: Sequence[list[int]],
    *,
    tokens: int,
    temperature: float,
    ends: Collection[int],
) -> list[list[int]]:
    """Up to `tokens` ids after each prompt, and before any of the `ends`.

    Widths are rounded up to powers of two. One size of batch and of width takes two compilations: one for the prompts,
    and one for all later tokens.
    """
    size, longest = min(len(prompts), _AT_ONCE), max(map(len, prompts))
    width, room = (min(max(2 ** (n - 1).bit_length(), _NARROWEST), a.positions) for n in (longest, longest + tokens))
    shape = size, room, a.shared_heads, a.head_width
    rows: list[list[int]] = []
    for start in range(0, len(prompts), size):
        batch = [prompts[min(start + row, len(prompts) - 1)] for row in range(size)]
        lengths = np.array([len(prompt) for prompt in batch], np.int32)
        # The padding enters the cache too, but a new token overwrites it before any other may see that place.
        ids = np.array([prompt + [a.padding_id] * (width - len(prompt)) for prompt in batch], np.int32)
        first, last = np.zeros_like(lengths), lengths - 1
        cache = [(jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.float32)) for _ in range(a.depth)]
        written, going = np.zeros((size, tokens), np.int32), np.ones(size, bool)
        counts = np.zeros_like(lengths)
        for step in range(tokens):
            draw = None if key is None else jax.random.fold_in(key, start * tokens + step)
            written[:, step], cache = _next_token(draw, graphdef, params, cache, ids, first, last, temperature)
            going &= ~np.isin(written[:, step], list(ends))
            counts += going
            if not going.any():
                break
            ids, first, last = written[:, step, None].copy(), lengths + step, np.zeros_like(lengths)
        rows += [row[:count].tolist() for row, count in zip(written, counts, strict=True)]
    return rows[: len(prompts)]


@functools.partial(jax.jit, static_argnames="graphdef", donate_argnames="cache")
def _next_token(
    key: jax.Array | None,
    graphdef: Any,
    params: PyTree,
    cache: Cache,
    ids: jax.Array,
    first: jax.Array,
    last: jax.Array,
    temperature: float,
) -> tuple[jax.Array, Cache]:
    """Reads each row of `ids` from the place `first` on, and chooses what follows its column `last`."""

    def forward(params: PyTree) -> tuple[jax.Array, Cache]:
        model = nnx.merge(graphdef, params, copy=True)
        past = CachedPast(first[:, None] + jnp.arange(ids.shape[1]), cache)
        states = model.backbone({"ids": ids}, Dropout(None), past)
        return model.vocabulary_logits(states[jnp.arange(len(ids)), last]), past.cache

    logits, cache = factored(forward)(params)
    return logits.argmax(-1) if key is None else jax.random.categorical(key, logits / temperature), cache

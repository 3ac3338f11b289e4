"""Decides which examples share a batch. Texts of like length do, at one of a few widths, as each width is compiled."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from robustlr.data._dataset import Split
from robustlr.data._tokens import is_text, text_lengths

_NARROWEST, _WIDTH_RATIO = 10, 1.6
_MOST_WIDTHS = {False: 3, True: 6}  # By whether texts are divided finely.
_LEAST_SAVING = {False: 0.15, True: 0.04}  # The share of all tokens, padding included, that one more width must save.


class Batch(NamedTuple):
    """The examples of one batch.

    Attributes:
        rows: Their places. A short batch repeats its last, so that one shape serves.
        real: How many come before the repeats.
        width: The tokens to keep of each text; None for other inputs.
    """

    rows: np.ndarray
    real: int
    width: int | None = None

    def cut(self, array: Any) -> Any:
        """An array of these rows, without the padding beyond `width`. One with a number a row stays as it is."""
        return array if self.width is None or array.ndim < 2 else array[..., : self.width]

    def of(self, split: Split) -> Split:
        return Split(self.cut(split.x[self.rows]), self.cut(split.y[self.rows]))


def training_batches(x: Any, size: int, seed: int, *, finely: bool = False) -> Callable[[int], Batch]:
    """Gives the batch of any step, from the seed and that step's number alone.

    Each pass over the inputs `x` has `len(x) // size` batches, and shows no example twice. `finely` gives texts
    more widths, whose compilation a long run repays.
    """
    count = len(x) // size
    widths = _padded_lengths(text_lengths(x), finely) if is_text(x) else None

    @functools.lru_cache(2)
    def one_pass(number: int) -> np.ndarray:
        rng = np.random.default_rng([seed, number])
        order = rng.permutation(len(x))[: count * size]
        if widths is None:
            return order.reshape(count, size)
        return rng.permutation(order[np.argsort(widths[order], kind="stable")].reshape(count, size))

    def batch(step: int) -> Batch:
        rows = one_pass(step // count)[step % count]
        return Batch(rows, size, None if widths is None else int(widths[rows].max()))

    return batch


def scoring_batches(x: Any, size: int) -> list[Batch]:
    """Batches that show each of the inputs `x` once. `in_order` sorts their results back."""
    if is_text(x):
        return batches_by_length(text_lengths(x), lambda width: size)
    return [_filled(np.arange(start, min(start + size, len(x))), size) for start in range(0, len(x), size)]


def batches_by_length(lengths: np.ndarray, size_at: Callable[[int], int]) -> list[Batch]:
    """`scoring_batches` for texts of these lengths, the longest first. A batch's size may depend on its width."""
    widths, order, batches = _padded_lengths(lengths), np.argsort(-lengths, kind="stable"), []
    while len(order):
        size = size_at(width := int(widths[order[0]]))
        batches.append(_filled(order[:size], size, width))
        order = order[size:]
    return batches


def in_order(batches: Sequence[Batch], results: Iterable[Any]) -> np.ndarray:
    """One result for each example, in the examples' order, from an array `[rows, ...]` for each batch."""
    joined = np.concatenate([np.asarray(result)[: batch.real] for batch, result in zip(batches, results, strict=True)])
    return joined[np.argsort(np.concatenate([batch.rows[: batch.real] for batch in batches]))]


def width_ladder(longest: int) -> list[int]:
    """The widths to choose among, the widest first."""
    widths = [longest]
    while widths[-1] / _WIDTH_RATIO >= _NARROWEST:
        widths.append(round(widths[-1] / _WIDTH_RATIO))
    return widths


def _padded_lengths(lengths: np.ndarray, finely: bool = False) -> np.ndarray:
    """Each text's width, among the few of the ladder that save the most padding."""
    widest, *narrower = width_ladder(int(lengths.max(initial=1)))
    padded = np.full(len(lengths), widest)
    narrower = np.unique(np.quantile(lengths, np.linspace(0, 1, 100), method="higher")).tolist() if finely else narrower
    for _ in range(_MOST_WIDTHS[finely] - 1):
        choices = (np.where(lengths <= width, np.minimum(padded, width), padded) for width in narrower)
        best = min(choices, key=np.sum, default=padded)
        padded = best if best.sum() <= (1 - _LEAST_SAVING[finely]) * padded.sum() else padded
    return padded


def _filled(rows: np.ndarray, size: int, width: int | None = None) -> Batch:
    return Batch(np.pad(rows, (0, size - len(rows)), "edge"), len(rows), width)

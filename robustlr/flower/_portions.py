"""How many of a person's rows go into one answer, and which. That bounds the time that a person can add."""

from collections.abc import Sequence

import numpy as np

_FEWEST_ROWS, _MOST_ROWS, _TOKENS = 4, 16, 512


def portions(widths: Sequence[int] | None) -> list[int]:
    """The most rows of a person whose longest text has each of these widths. For pictures, one figure."""
    if widths is None:
        return [_MOST_ROWS]
    return [min(max(_TOKENS // width, _FEWEST_ROWS), _MOST_ROWS) for width in widths]


class Portions:
    """The rows are shuffled once, so that a draw takes no longer for a person who has very many."""

    def __init__(self, people: np.ndarray, lengths: np.ndarray | None, widths: Sequence[int] | None) -> None:
        self._rng = np.random.default_rng()
        self._order = np.lexsort((self._rng.random(len(people)), people))
        _, self._starts, self._sizes = np.unique(people[self._order], return_index=True, return_counts=True)
        most = np.array(_MOST_ROWS)
        if lengths is not None and widths is not None:
            longest = np.maximum.reduceat(lengths[self._order], self._starts)
            most = np.array(portions(sorted(widths)))[np.searchsorted(sorted(widths), longest)]
        self._owners = np.repeat(np.arange(len(self._sizes)), np.minimum(self._sizes, most))

    def draw(self) -> np.ndarray:
        """Of each person, a run of rows from a random place on."""
        places = self._rng.integers(self._sizes)[self._owners] + np.arange(len(self._owners))
        return self._order[self._starts[self._owners] + places % self._sizes[self._owners]]

"""Examples that stay on disk until they are asked for."""

import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from robustlr.data._sizes import check_fits

LARGEST_IN_MEMORY = 2**31  # Bytes, decoded. It is fixed, so that a run means the same on every machine.
_THREADS = min(os.cpu_count() or 1, 16)
_MOST_NAMED = 3


@dataclasses.dataclass(frozen=True)
class Stream:
    """Stands in for an array of pictures: indexing its first axis reads them.

    Attributes:
        read: Gives one picture by its number in the source, or raises a `ValueError` that names it.
        rows: Those numbers.
        example_shape: That of one picture.
        name: Identifies the source, in place of a digest of its contents.
    """

    read: Callable[[int], np.ndarray]
    rows: np.ndarray
    example_shape: tuple[int, ...]
    name: str
    dtype = np.dtype(np.uint8)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.example_shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> np.ndarray:
        rows = self.rows[index]
        size = rows.size * math.prod(self.example_shape)
        check_fits(f"{rows.size:,} pictures", size, "Lower --image-size, or let them stream")
        pictures = np.empty((rows.size, *self.example_shape), self.dtype)

        def fill(place: int) -> None:
            pictures[place] = self.read(int(rows.flat[place]))

        for_each(rows.size, fill)
        return pictures.reshape(*rows.shape, *self.example_shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def select(self, index: Any) -> "Stream":
        """Some of the pictures, still unread."""
        return dataclasses.replace(self, rows=self.rows[index])


def for_each(count: int, work: Callable[[int], None]) -> None:
    """Works on several pictures at once. Those that raise a `ValueError` are named together."""
    problems: list[str] = []

    def share(first: int) -> None:
        for place in range(first, count, _THREADS):
            try:
                work(place)
            except ValueError as error:
                problems.append(str(error))

    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(share, range(min(_THREADS, count))))
    if problems := sorted(set(problems)):
        more = [f"{len(problems) - _MOST_NAMED:,} more cannot be read."] * (len(problems) > _MOST_NAMED)
        raise ValueError(" ".join(problems[:_MOST_NAMED] + more))


def held(pictures: Stream, stream: bool | None) -> Stream | np.ndarray:
    """`pictures` as they are if they are to stream, and else in memory."""
    return pictures if (pictures.size > LARGEST_IN_MEMORY if stream is None else stream) else pictures[:]


def select(x: Any, index: Any) -> Any:
    return x.select(index) if isinstance(x, Stream) else x[index]


def concatenate(xs: Sequence[Any]) -> Any:
    """Arrays, or selections of one stream."""
    if isinstance(xs[0], Stream):
        return dataclasses.replace(xs[0], rows=np.concatenate([x.rows for x in xs]))
    return np.concatenate(xs)

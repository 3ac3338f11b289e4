"""Labelled examples."""

import dataclasses
import hashlib
from typing import Any

import numpy as np

from robustlr.data._stream import Stream, select

TEST_SHARE = 0.2
UNLABELLED = -1


@dataclasses.dataclass(frozen=True)
class Split:
    """Inputs and their targets.

    Attributes:
        x: `[examples, ...]`, channels last: uint8 pixels, or float32. `inputs` gives what a model takes. For
            data that streams, it only stands in for the array: indexing it, or `take`, reads the examples. Text is
            `[examples, length]` of int32, as `pack` makes it.
        y: `[examples]`: int32 class indices, which are `UNLABELLED` in data without labels, or float32 quantities.
            For a language model it is `[examples, length]`.
        people: `[examples]` of int32, which the examples of one person share. None unless the data names people.
    """

    x: Any
    y: np.ndarray
    people: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.y)

    def take(self, index: np.ndarray | slice) -> "Split":
        return Split(self.x[index], self.y[index], None if self.people is None else self.people[index])

    def sample(self, seed: int, count: int | None) -> "Split":
        """Up to `count` random examples. With one seed, a smaller sample is the start of a larger one."""
        return self.take(np.random.default_rng(seed).permutation(len(self))[:count])

    def inputs(self) -> np.ndarray:
        """`x` as float32, with pixels in [0, 1]. Text stays as it is."""
        return as_inputs(np.asarray(self.x))


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Three disjoint splits.

    Attributes:
        train: The examples to learn from.
        validation: Those to choose settings by. It may be empty.
        test: Those to measure the finished model on.
        classes: The name of each class index.
        bounds: (0, 1) for pixels; None for inputs with no natural limits.
        preprocessing: How a picture or a table's row became an input. None for arrays.
        notes: What the reader chose or left out.
        target: The name of the quantity that `y` holds; None for classes.
    """

    train: Split
    validation: Split
    test: Split
    classes: tuple[str, ...]
    bounds: tuple[float, float] | None
    preprocessing: dict[str, Any] | None = None
    notes: tuple[str, ...] = ()
    target: str | None = None

    @property
    def streams(self) -> bool:
        return isinstance(self.train.x, Stream)

    @property
    def has_labels(self) -> bool:
        """Whether a model can be scored on it. A language model's text is its own label."""
        return self.test.y.dtype.kind == "f" or bool((self.test.y != UNLABELLED).any())

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.train.x.shape[1:]


def as_inputs(x: Any) -> Any:
    """Scales uint8 pixels, of NumPy or JAX, to [0, 1]."""
    return x.astype(np.float32) / 255 if x.dtype == np.uint8 else x


def channel_statistics(split: Split) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation along the last axis, from up to 5,000 evenly spaced examples."""
    count = 256 if isinstance(split.x, Stream) else 5000
    x = split.take(slice(None, None, -(-len(split) // count))).inputs()
    rows = x.reshape(-1, x.shape[-1])
    mean, std = rows.mean(0, dtype=np.float64), rows.std(0, dtype=np.float64)
    return mean.astype(np.float32), np.where(std > 0, std, 1).astype(np.float32)


def fingerprint(dataset: Dataset) -> str:
    """A digest of every example, label and split. Examples that stream count by their names."""
    digest = hashlib.sha256(repr((dataset.input_shape, dataset.classes)).encode())
    for split in (dataset.train, dataset.validation, dataset.test):
        streams = isinstance(split.x, Stream)
        digest.update(split.x.name.encode() + split.x.rows.tobytes() if streams else np.ascontiguousarray(split.x).data)
        digest.update(np.ascontiguousarray(split.y).reshape(-1).data)
    return digest.hexdigest()


def hold_out(split: Split, share: float, rng: np.random.Generator, *, stratified: bool = True) -> tuple[Split, Split]:
    """The rest, and a random `share` of each class. Every class keeps at least one example in the rest.

    Unless `stratified`, all examples count as one class, so that which are held says nothing about the others' labels.
    Where the split has people, that share of them is held, each with all their examples.
    """
    held, strata = np.zeros(len(split), bool), split.y if stratified else np.zeros(len(split), np.int8)
    if split.people is None:
        for label in np.unique(strata):
            members = rng.permutation(np.flatnonzero(strata == label))
            held[members[: min(round(share * len(members)), len(members) - 1)]] = True
    else:
        held = _held_people(split.people, strata, share, rng)
    rest, out = (
        Split(select(split.x, rows), split.y[rows], None if split.people is None else split.people[rows])
        for rows in (~held, held)
    )
    return rest, out


def _held_people(people: np.ndarray, strata: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """People are held in a random order, but for the first one to have each class."""
    distinct, index = np.unique(people, return_inverse=True)
    turns = rng.permutation(len(distinct))[index]
    order = np.argsort(turns)
    staying = turns[order[np.unique(strata[order], return_index=True)[1]]]
    return np.isin(turns, np.setdiff1d(turns, staying)[: round(share * len(distinct))])


def public_view(dataset: Dataset) -> Dataset:
    """`dataset` with held-out examples in place of the training ones, for what must not depend on those."""
    return dataclasses.replace(dataset, train=dataset.validation if len(dataset.validation) else dataset.test)

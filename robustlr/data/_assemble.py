"""Checks a source's shards against one another, and joins them into a `Dataset`."""

import collections
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from robustlr.data._dataset import TEST_SHARE, Dataset, Split, hold_out
from robustlr.data._labels import check_class_count, class_names
from robustlr.data._people import check_people, person_numbers
from robustlr.data._quantities import with_quantities
from robustlr.data._source import Names, PublicRows, Quantity, Shard
from robustlr.data._stream import Stream, concatenate, select

_MOST_CHANNELS = 4
_MOST_SCALE_RATIO = 10

Masks = Sequence[np.ndarray]  # For each shard, which of its rows are public.


def divided(
    source: object,
    shards: list[Shard],
    validation: float,
    seed: int,
    *,
    private: bool = False,
    stored_classes: Collection[str] = (),
    quantity: Quantity = False,
) -> Dataset:
    """The three splits. If the training part is `private`, the other parts alone decide the scale and the classes."""
    parts = _parts(shards)
    shards = checked_together(with_quantities(shards, [private and part == "train" for part in parts], quantity))
    if "train" not in parts:
        raise ValueError(f"{str(source)!r} has no training examples. Expected x_train, or train in a name.")
    public = [np.full(len(s.y), part != "train") for s, part in zip(shards, parts, strict=True)] if private else None
    inputs, bounds = common_inputs(shards, public)
    target = shards[0].target
    labels, classes = ([shard.y for shard in shards], ()) if target else class_indices(shards, public, stored_classes)

    # Rows' numbers are split in place of the inputs, which are then copied only once.
    sizes, y = [len(x) for x in inputs], np.concatenate(labels)
    masks = (np.repeat([part == name for part in parts], sizes) for name in ("train", "validation", "test"))
    if (names := people_in(shards)) is not None:
        check_people(names, np.repeat(parts, sizes))
    rows = Split(np.arange(len(y), dtype=np.int32), y, None if names is None else person_numbers(names))
    train, held, test = map(rows.take, masks)
    if not target:
        check_classes(source, train, y, classes)
    del labels, y, rows
    rng = np.random.default_rng(seed)
    if not len(test):
        train, test = hold_out(train, TEST_SHARE, rng, stratified=not target)
    if not len(test):
        check_enough_people(source, train)
        reason = "it needs 3." if target else "no class has 3. Are the labels classes?"
        raise ValueError(f"{str(source)!r} has too few examples to split: {reason}")
    if not len(held):
        train, held = hold_out(train, validation, rng, stratified=not target)
    train, held, test = (Split(_gathered(inputs, split.x), split.y, split.people) for split in (train, held, test))
    return Dataset(train, held, test, classes, bounds, shards[0].preprocessing, shards[0].notes, target)


def people_in(shards: list[Shard]) -> np.ndarray | None:
    """The name of each row's person."""
    named = [shard.people for shard in shards if shard.people is not None]
    return np.concatenate(named) if named else None


def check_enough_people(source: object, unsplit: Split) -> None:
    """Blames the people, if there are any, for rows of which none could be held out."""
    if unsplit.people is not None:
        raise ValueError(
            f"{str(source)!r} has too few people to split: it needs 3, and one who is not needed for a class. Add a "
            "test part, or check --person-column."
        )


def _gathered(inputs: list[Any], rows: np.ndarray) -> Any:
    """`rows` ascend, and count through all of `inputs`."""
    if isinstance(inputs[0], Stream):
        return select(concatenate(inputs), rows)
    starts = np.cumsum([0, *map(len, inputs)])
    cuts = np.searchsorted(rows, starts.astype(rows.dtype))
    for x, first, last in zip(inputs, cuts, cuts[1:], strict=False):
        if len(x) == last - first == len(rows):
            return np.ascontiguousarray(x)
    gathered, step = np.empty((len(rows), *inputs[0].shape[1:]), inputs[0].dtype), _rows_at_once(inputs[0])
    for x, start, first, last in zip(inputs, starts, cuts, cuts[1:], strict=False):
        for low in range(first, last, step):
            block = slice(low, min(low + step, last))
            gathered[block] = x[rows[block] - start]
    return gathered


def _rows_at_once(x: np.ndarray) -> int:
    return max(2**18 // x[0].size, 1)


def _parts(shards: list[Shard]) -> list[str]:
    """Each shard's split."""
    if any(shard.part == "train" for shard in shards):
        check_train_is_named(shards)
    return meanings([shard.part for shard in shards])


def meanings(parts: list[str | None]) -> list[str]:
    """A `dev` part is the test split, unless there is one."""
    meaning = {None: "train", "dev": "validation" if "test" in parts else "test"}
    return [meaning.get(part) or str(part) for part in parts]


def public_masks(
    public: PublicRows, parts: Sequence[str | None], sizes: Sequence[int], names: Names = None
) -> list[np.ndarray]:
    """`Masks` for files that have these parts and numbers of rows."""
    told = [part for part, size in zip(parts, sizes, strict=True) for _ in range(size)]
    return np.split(np.asarray(public(told, names), bool), np.cumsum(sizes)[:-1])


def check_train_is_named(shards: list[Shard]) -> None:
    """Refuses a file whose name tells no split, beside others whose names do."""
    if len(parts := {shard.part for shard in shards}) > 1 and None in parts:
        stray = next(shard for shard in shards if shard.part is None)
        raise ValueError(f"Cannot tell which split {stray.origin} belong to. Put train or test in the name.")


def lists_classes(shards: list[Shard]) -> bool:
    """Whether the classes are a list that the source gives, and not the labels that its rows happen to have."""
    return any(shard.classes is not None and shard.y.dtype.kind not in "SU" for shard in shards)


def checked_together(shards: list[Shard]) -> list[Shard]:
    shards = [_checked(shard) for shard in shards]
    for shard in shards:
        if shard.x.shape[1:] != shards[0].x.shape[1:]:
            raise ValueError(
                f"All examples must have one shape, got {shards[0].x.shape[1:]} in {shards[0].origin} and "
                f"{shard.x.shape[1:]} in {shard.origin}."
            )
    if not _are_pictures(shards):
        _check_scales(shards)
    return shards


def _are_pictures(shards: list[Shard]) -> bool:
    return all(shard.preprocessing and shard.preprocessing["kind"] == "picture" for shard in shards)


def _checked(shard: Shard) -> Shard:
    """The shard with labels as a vector and images channels-last."""
    x, y, origin = shard.x, shard.y, shard.origin
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    if x.ndim < 2 or y.ndim != 1 or len(x) != len(y) or not x.size:
        raise ValueError(
            f"{origin} must have the shapes [examples, ...] and [examples], and not be empty; "
            f"got {x.shape} and {shard.y.shape}."
        )
    if x.dtype.kind not in "biuf" or y.dtype.kind not in "biufUS":
        raise ValueError(f"{origin} must be real numbers and class labels, got {x.dtype} and {y.dtype}.")
    if x.dtype.kind == "f":
        with np.errstate(over="ignore"):
            x = x.astype(np.float32, copy=False)
        if not np.isfinite([x.min(), x.max()]).all():
            bad = np.flatnonzero(~np.isfinite(x).reshape(len(x), -1).all(1))
            raise ValueError(
                f"{origin}: {bad.size} of the inputs hold NaN or infinity, first example {bad[0]}. Remove or fill them."
            )
    x = x if _are_pictures([shard]) else channels_last(x)
    if shard.target:
        return shard._replace(x=x, y=y)
    if y.dtype.kind == "f" and (bad := np.flatnonzero(~np.isfinite(y) | (y != np.round(y)))).size:
        raise ValueError(f"{origin}: labels must be whole numbers or words, got {y[bad[0]]} for example {bad[0]}.")
    classes = None if shard.classes is None else _as_text(shard.classes)
    y = _as_text(y) if y.dtype.kind in "SU" else y if y.dtype.kind == "i" else y.astype(np.int64)
    return shard._replace(x=x, y=y, classes=classes)


def channels_last(x: np.ndarray) -> np.ndarray:
    if x.ndim == 4 and x.shape[1] in (1, 3) and x.shape[3] > _MOST_CHANNELS:
        return np.moveaxis(x, 1, 3)
    return x[..., None] if x.ndim == 3 else x


def _as_text(array: np.ndarray) -> np.ndarray:
    return np.char.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array.astype(str, copy=False)


def _check_scales(shards: list[Shard]) -> None:
    """Refuses shards that were preprocessed differently, judged by the median size of their non-zero values."""
    sizes = {}
    for shard in shards:
        sample = np.abs(shard.x[:: max(shard.x.size // 10**5, 1)].astype(np.float32))
        if np.count_nonzero(sample) >= 100:
            sizes[shard.origin] = np.median(sample[sample > 0])
    order = sorted(sizes, key=sizes.__getitem__)
    if order and sizes[order[-1]] > _MOST_SCALE_RATIO * sizes[order[0]]:
        raise ValueError(
            f"Inputs are typically of size {sizes[order[0]]:.2g} in {order[0]}, but {sizes[order[-1]]:.3g} in "
            f"{order[-1]}. Use one scale."
        )


def common_inputs(
    shards: list[Shard], public: Masks | None = None
) -> tuple[list[np.ndarray], tuple[float, float] | None]:
    """All inputs in one type, and their bounds: images in [0, 1] or with whole values to 255 are pixels."""
    xs = [shard.x for shard in shards]
    if _are_pictures(shards):
        return xs, (0.0, 1.0)
    if xs[0].ndim == 4:
        shown = xs if public is None else [x[mask] for x, mask in zip(xs, public, strict=True) if mask.any()]
        for white, dtype in ((1, np.float32), (255, np.uint8)):
            if not all(_are_pixels(x, white) for x in shown):
                continue
            if public is not None and (odd := [s.origin for s in shards if not _are_pixels(s.x, white)]):
                kind = "in [0, 1]" if white == 1 else "whole up to 255"
                raise ValueError(f"The held-out images are pixels, {kind}, but {odd[0]} are not. Use one scale.")
            return [x.astype(dtype, copy=False) for x in xs], (0.0, 1.0)
    return [x.astype(np.float32, copy=False) for x in xs], None


def _are_pixels(x: np.ndarray, white: int) -> bool:
    if x.min() < 0 or x.max() > white:
        return False
    blocks = (x[start : start + _rows_at_once(x)] for start in range(0, len(x), _rows_at_once(x)))
    return white == 1 or x.dtype.kind != "f" or all((block == np.round(block)).all() for block in blocks)


def class_indices(
    shards: list[Shard], public: Masks | None = None, stored_classes: Collection[str] = ()
) -> tuple[list[np.ndarray], tuple[str, ...]]:
    """Each shard's class indices, and the classes. Labels that are just a run's `stored_classes` stay as they are."""
    if len({shard.y.dtype.kind for shard in shards}) > 1:
        raise ValueError(f"Labels must be all numbers or all words; {shards[0].origin} differ from other parts.")
    values = np.unique(np.concatenate([np.unique(shard.y) for shard in shards]))
    names = next((shard.classes for shard in shards if shard.classes is not None), None)
    for shard in shards:
        if shard.classes is not None and names is not None and not np.array_equal(shard.classes, names):
            raise ValueError(f"All files must list the same classes in one order; those with {shard.origin} differ.")
    check_class_count(max(len(values), 0 if names is None else names.size), shards[0].origin)
    if values.dtype.kind == "U" and set(values.tolist()) != set(stored_classes):
        named = _class_names(shards, public)
        classes, indices = np.unique([named[value] for value in values.tolist()], return_inverse=True)
        return [indices.astype(np.int32)[np.searchsorted(values, s.y)] for s in shards], tuple(classes.tolist())
    if names is None or values.dtype.kind == "U":
        return [np.searchsorted(values, shard.y).astype(np.int32) for shard in shards], tuple(map(str, values))
    if names.ndim != 1 or values[0] < 0 or values[-1] >= len(names):
        raise ValueError(
            f"Labels must index the array classes, of shape {names.shape}; got labels from {values[0]} to {values[-1]}."
        )
    return [shard.y.astype(np.int32, copy=False) for shard in shards], tuple(names.tolist())


def _class_names(shards: list[Shard], public: Masks | None) -> dict[str, str]:
    counts = collections.Counter(label for shard in shards for label in shard.y.tolist())
    shown = None
    if public is not None:
        shown = {label for shard, mask in zip(shards, public, strict=True) for label in shard.y[mask].tolist()}
    return class_names(counts, lambda label: next(s.origin for s in shards if label in s.y), shown)


def check_classes(source: object, train: Split, labels: np.ndarray, classes: tuple[str, ...]) -> None:
    learnt = np.unique(train.y)
    if len(learnt) < 2:
        raise ValueError(f"{str(source)!r} must have at least 2 classes to train on, got only {classes[learnt[0]]!r}.")
    if (unknown := np.setdiff1d(labels, learnt)).size:
        raise ValueError(
            f"{str(source)!r} has the label {classes[unknown[0]]!r} in held-out examples but in no training "
            "example. Do the splits number their classes alike?"
        )

"""Reads pictures, arrays and tables as the inputs of a model that exists already, with their labels if it can."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from robustlr._checks import check_integer, check_number
from robustlr.data._any_source import read_any
from robustlr.data._assemble import checked_together, class_indices, divided, meanings
from robustlr.data._dataset import UNLABELLED, Dataset, Split
from robustlr.data._labels import PRETRAINING_CLASSES, numbered, places_by_name
from robustlr.data._pictures import for_pixels
from robustlr.data._source import Quantity, Reading, Shard, Target, some

_FEWEST_EXAMPLES = 8


def read_for_model(
    source: str | os.PathLike[str],
    reading: Reading,
    *,
    input_shape: Sequence[int] | None,
    pixels: bool | None,
    classes: Sequence[str] | None,
    target: str | None = None,
    usual_label: str | None = None,
    validation: float,
    seed: int,
) -> Dataset:
    """The three splits, whose `y` index the model's classes, are its quantity, or are all `UNLABELLED`.

    Data that could be trained on is split just as `train` splits it.

    Args:
        source: As for `load`, but it needs no labels.
        reading: Its `stored` is the model's `preprocessing`. Its `label` must exist, and its `quantity` counts only
            where the data decides the classes.
        input_shape: That of one input. None lets `reading.stored`, or else the data, decide.
        pixels: Whether the model takes pixels in [0, 1]. None lets the data decide.
        classes: In the order of the logits. None lets the data decide; with no classes, labels are ignored.
        target: The name of the quantity that a regression model predicts.
        usual_label: The column that held the labels in training. A table of features need not have it.
        validation, seed: As for `load`.
    """
    check_number("validation", validation, below=1)
    check_integer("seed", seed, low=0)
    shape, classes = None if input_shape is None else tuple(input_shape), None if classes is None else tuple(classes)
    stored = reading.stored or (for_pixels(shape, pixels is not False) if shape else None)
    reading = dataclasses.replace(reading, stored=stored, quantity=_quantity(reading, classes, target))
    shards, labelled = read_any(source, reading, classes or (), [usual_label, target])
    if (count := sum(len(np.atleast_1d(shard.y)) for shard in shards)) < _FEWEST_EXAMPLES and shards[0].x.ndim > 1:
        raise ValueError(
            f"{str(source)!r} must have at least {_FEWEST_EXAMPLES} examples, some to fit the model on and others to "
            f"measure it; got {count}. Give a few hundred if you can."
        )
    shards = _with_train(shards)

    def divide(shards: list[Shard], quantity: Quantity = False) -> Dataset:
        return divided(source, shards, validation, seed, stored_classes=classes or (), quantity=quantity)

    if not labelled:
        dataset = _unlabelled(_unstratified(shards, divide), classes, target)
    elif classes is None and not target:
        dataset = divide(shards, reading.quantity)
    elif target and not (shards[0].target or _are_numbers(shards[0])):
        note = f"The labels are classes, and the model predicts the quantity {target}, so they are not used."
        dataset = _unlabelled(_by_classes(shards, (), divide), classes, target, note)
    elif target:
        dataset = dataclasses.replace(divide(shards, True), target=target)
    elif classes:
        dataset = _on_classes(_by_classes(shards, classes, divide), classes)
    else:
        fractions = shards[0].target or any(s.y.dtype.kind == "f" and (s.y != np.round(s.y)).any() for s in shards)
        dataset = _unlabelled(divide(shards, True) if fractions else _by_classes(shards, (), divide), (), None)
    return _as_model_takes(source, dataset, shape, pixels)


def _quantity(reading: Reading, classes: tuple[str, ...] | None, target: str | None) -> Quantity:
    def has_fractions(found: Target) -> bool:
        return not all(value.is_integer() for value in found.counts)

    if target or classes:
        return bool(target)
    return reading.quantity if classes is None else has_fractions


def _are_numbers(shard: Shard) -> bool:
    return shard.classes is None and not shard.preprocessing and shard.y.dtype.kind in "iuf"


def _with_train(shards: list[Shard]) -> list[Shard]:
    """Held-out parts are data enough for a trained model: a lone one is split, and of two the test part stays."""
    parts = meanings([shard.part for shard in shards])
    if "train" in parts:
        return shards
    kept = "test" if len(set(parts)) > 1 else None
    return [shard._replace(part=part if part == kept else None) for shard, part in zip(shards, parts, strict=True)]


def _unstratified(shards: list[Shard], divide: Callable[[list[Shard]], Dataset]) -> Dataset:
    """`divided` leaves a quantity as it is, and asks nothing of its values."""
    return dataclasses.replace(divide([shard._replace(target="y") for shard in shards]), target=None)


def _by_classes(shards: list[Shard], known: Sequence[str], divide: Callable[[list[Shard]], Dataset]) -> Dataset:
    """With the data's own classes. Labels that are too scarce to train on are split with no regard to class."""
    ys, classes = class_indices(checked_together(shards), None, known)
    parts = meanings([shard.part for shard in shards])
    learnt = np.concatenate([y for y, part in zip(ys, parts, strict=True) if part == "train"])
    sizes = np.unique_counts(learnt).counts
    if 1 < len(sizes) == len(np.unique(np.concatenate(ys))) and ("test" in parts or sizes.max() > 2):
        return divide(shards)
    indexed = [shard._replace(y=y) for shard, y in zip(shards, ys, strict=True)]
    return dataclasses.replace(_unstratified(indexed, divide), classes=classes)


def _on_classes(dataset: Dataset, classes: tuple[str, ...]) -> Dataset:
    """With the model's `classes` in place of its own, or with no labels if they are other classes."""
    own, notes = dataset.classes, dataset.notes
    used = np.unique(np.concatenate([dataset.train.y, dataset.validation.y, dataset.test.y])).tolist()
    # MNIST's 0 to 9 count its own classes, and are not the first ten of ImageNet.
    foreign = len(own) < PRETRAINING_CLASSES <= len(classes) and own == numbered(len(own))
    places = [UNLABELLED if foreign or place is None else place for place in places_by_name(classes, own)]
    if unknown := [own[label] for label in used if places[label] == UNLABELLED]:
        guessed = None if foreign else _by_place(own, classes, named=len(unknown) < len(used))
        if guessed is None:
            note = (
                f"The labels are not used, as these are not classes of the model: {_quoted(unknown)}. It has "
                f"{_quoted(classes)}. If these are the same classes, name them alike."
            )
            return _unlabelled(dataset, classes, None, note)
        places, meant = guessed, _quoted([classes[guessed[label]] for label in used])
        notes += (f"The labels {_quoted([own[n] for n in used])} are taken to be {meant}. If not, name them alike.",)
    indices = np.array(places, np.int32)
    return _changed(dataset, lambda split: Split(split.x, indices[split.y]), classes=classes, notes=notes)


def _by_place(own: tuple[str, ...], classes: tuple[str, ...], *, named: bool) -> list[int] | None:
    """The classes' indices, where one side only numbers them. `named` says that some labels are classes' names."""
    indices = numbered(len(classes))
    if len(own) == len(classes) and (indices in (own, classes) or len(own) >= PRETRAINING_CLASSES):
        return list(range(len(own)))
    return list(map(int, own)) if not named and set(own) <= set(indices) else None


def _quoted(names: Sequence[str]) -> str:
    return some([f"{name!r:.40}" for name in names])


def _unlabelled(dataset: Dataset, classes: tuple[str, ...] | None, target: str | None, *notes: str) -> Dataset:
    def blank(split: Split) -> Split:
        return Split(split.x, np.full(len(split), UNLABELLED, np.int32))

    return _changed(dataset, blank, classes=classes or (), target=target, notes=dataset.notes + notes)


def _changed(dataset: Dataset, change: Callable[[Split], Split], **fields: Any) -> Dataset:
    train, validation, test = map(change, (dataset.train, dataset.validation, dataset.test))
    return dataclasses.replace(dataset, train=train, validation=validation, test=test, **fields)


def _as_model_takes(source: object, dataset: Dataset, shape: tuple[int, ...] | None, pixels: bool | None) -> Dataset:
    kind = (dataset.preprocessing or {}).get("kind")
    if kind == "picture" and pixels is False:
        raise ValueError(f"{str(source)!r} holds pictures, and this model takes no pixels. Give data like its own.")
    if shape is not None and dataset.input_shape != shape:
        remedy = {
            "picture": "Leave out --image-size, or give data like the model's own",
            "table": "Give just the model's columns: --ignore leaves one out, and --label names the labels",
        }.get(str(kind), "Save arrays of that shape")
        raise ValueError(
            f"This model takes inputs of shape {shape}; {str(source)!r} has {dataset.input_shape}. {remedy}."
        )
    if pixels and dataset.bounds is None:
        raise ValueError(
            f"This model takes pixels, and {str(source)!r} holds other values. Give images in [0, 1] or whole up to "
            "255, not normalised."
        )
    if pixels is False and dataset.bounds:  # Its numbers only look like pixels, and must keep their scale.
        return _changed(dataset, lambda split: Split(split.x.astype(np.float32, copy=False), split.y), bounds=None)
    return dataset

"""Puts the labels of data on the classes that a trained model has."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from robustlr.data import Dataset, Split, some
from robustlr.models import matching_rows


def places_among(classes: Sequence[str], labels: Sequence[str]) -> list[int] | None:
    """The class of each label: by name, whatever the case, or else as an index. None unless each has one."""
    named = matching_rows(tuple(classes), labels)
    if None not in named:
        return [place for place in named if place is not None]
    indices = {str(place): place for place in range(len(classes))}
    are_numbers = set(classes) != set(indices) and any(name.isdecimal() for name in classes)  # Then 1 may be a name.
    return [indices[label] for label in labels] if set(labels) <= set(indices) and not are_numbers else None


def with_classes(dataset: Dataset, classes: Sequence[str]) -> Dataset:
    """`dataset` with a model's `classes` in place of its own. Data without labels only takes their names."""
    if not dataset.has_labels:
        return dataclasses.replace(dataset, classes=tuple(classes))
    if (places := places_among(classes, dataset.classes)) is None:
        raise ValueError(
            f"The data has the labels {some(list(map(repr, dataset.classes)), 8)}, but the model's classes are "
            f"{some(list(map(repr, classes)), 8)}. Label the data with those names, or with their numbers from 0."
        )
    train, validation, test = (
        Split(split.x, np.array(places, np.int32)[split.y], split.people)
        for split in (dataset.train, dataset.validation, dataset.test)
    )
    pairs = zip(dataset.classes, places, strict=True)
    renamed = [f"{label} is {classes[place]}" for label, place in pairs if label != classes[place]]
    notes = (*dataset.notes, *[f"Among the model's classes, the label {some(renamed)}."] * bool(renamed))
    return Dataset(train, validation, test, tuple(classes), dataset.bounds, dataset.preprocessing, notes)

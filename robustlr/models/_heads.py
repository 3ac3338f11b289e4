"""Finds the user's classes among those of a checkpoint's trained classifier."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from robustlr.data import PRETRAINING_CLASSES, numbered, places_by_name

Names = tuple[str, ...]
Rows = list[int | None]  # For each class, its row of the trained classifier, if it has one.


def names_in(config: Mapping[str, Any]) -> Names:
    """A config.json's classes, in the order of the logits. Call it under `well_formed`."""
    labels = config.get("label_names") or config.get("pretrained_cfg", {}).get("label_names") or config.get("id2label")
    if not labels:
        labels = {str(number): name for name, number in (config.get("label2id") or {}).items()}
    names = [labels[number] for number in numbered(len(labels))] if isinstance(labels, dict) else labels
    placeholders = all(name == f"LABEL_{row}" for row, name in enumerate(names))  # As transformers makes them up.
    return () if placeholders else tuple(map(str, names))


def own_classes(source: str, names: Names, count: int) -> Names:
    """The names of a trained classifier of `count` rows."""
    if names and len(names) != count:
        raise ValueError(
            f"The config.json of model {source!r} names {len(names)} classes, but its classifier has {count}. "
            "Correct the names."
        )
    return names or numbered(count)


def matching_rows(own: Names, wanted: Sequence[str]) -> Rows:
    """The rows that certainly mean the `wanted` classes: those of the same name, or the only one spelt alike."""
    # Numbers are places, and no names: two of them say nothing about a classifier with ten.
    if own == numbered(len(own)) and len(own) != len(wanted):
        return [None] * len(wanted)
    return places_by_name(own, wanted)


def fits(own: Names, wanted: Sequence[str]) -> bool:
    """Whether a trained classifier has a row for every class, by name or by place."""
    return None not in matching_rows(own, wanted) or _by_place(own, wanted)


def kept_rows(source: str, own: Names, wanted: int | Sequence[str]) -> Rows:
    """The rows to keep of a trained classifier. It warns wherever a class gets a new row, or a row by its place."""
    if isinstance(wanted, int):
        if wanted == len(own):
            return list(range(wanted))
        wanted = numbered(wanted)
    rows = matching_rows(own, wanted)
    if None not in rows:
        return rows
    classifier = f"model {source!r} has a trained classifier for {_listed(own)}"
    if _by_place(own, wanted):
        warn(f"{classifier}. These are taken to be {_listed(wanted)}, in this order. If not, name them alike.")
        return list(range(len(own)))
    if len(own) < PRETRAINING_CLASSES:
        new = [name for name, row in zip(wanted, rows, strict=True) if row is None]
        warn(f"{classifier}. It starts anew for {_listed(new)}. If these are the same classes, name them alike.")
        return rows
    return [None] * len(wanted)


def with_rows(new: Any, trained: np.ndarray, rows: Rows) -> np.ndarray:
    """`new`, with the kept rows of `trained`. Both have their classes on the last axis."""
    return np.where([row is None for row in rows], new, trained[..., [row or 0 for row in rows]].astype(np.float32))


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def _by_place(own: Names, wanted: Sequence[str]) -> bool:
    """Whether there are as many classes, which one side only numbers, or which are those of the pretraining."""
    unnamed = numbered(len(own)) in (own, tuple(wanted))
    return len(own) == len(wanted) and (unnamed or len(own) >= PRETRAINING_CLASSES)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f"{name!r:.40}" for name in names[:8]) + (f" and {len(names) - 8:,} more" * (len(names) > 8))

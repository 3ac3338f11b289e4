"""Reads the data of a run, and identifies it by digests."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from robustlr.data import (
    READING,
    Dataset,
    PublicSplit,
    Reading,
    Shard,
    Split,
    check_classes_are_public,
    check_declared,
    check_train_is_named,
    divided,
    fingerprint,
    lists_classes,
    public_view,
    read_source,
    select,
)
from robustlr.store._upgrade import is_earlier


def load_data(source: str, config: Mapping[str, Any], stored: Mapping[str, Any] | None = None) -> Dataset:
    """A run's data, prepared as its `stored` run.json says if it has one.

    Under a budget, no row is held out unless it has been declared public, and only those decide how rows are read.
    """
    facts = stored["data"] if stored else {}
    reading = Reading(**{name: config.get(name) for name in READING}, stored=facts.get("preprocessing"))
    divide = functools.partial(divided, source, seed=config["seed"], stored_classes=facts.get("classes", ()))
    if config.get("epsilon") is None or source == "digits":
        return divide(read_source(source, reading), config["validation"])
    may_split = bool(config["public_split"])
    public = PublicSplit(source, config["seed"], may_split, config["validation"], by_name=not is_earlier(stored))
    shards = read_source(source, dataclasses.replace(reading, public=public))
    check_train_is_named(shards)
    if not stored:
        held_out = (shard.told_by for shard in shards if shard.told_by and shard.part != "train")
        check_declared(held_out, config.get("public_parts"))
    dataset = divide(_cut(shards, public), 0, private=True)
    if not lists_classes(shards):
        held = {*dataset.validation.y.tolist(), *dataset.test.y.tolist()}
        check_classes_are_public(dataset.classes, (dataset.classes[label] for label in held))
    if dataset.streams:
        raise ValueError(
            "--epsilon draws each batch from all rows in memory. Give --no-stream, or a lower --image-size."
        )
    return dataset


def _cut(shards: list[Shard], public: PublicSplit) -> list[Shard]:
    """The shards, cut so that each lies within one of the final parts."""
    told = [shard.part for shard in shards for _ in range(len(shard.y))]
    names = None if shards[0].names is None else [name for shard in shards for name in shard.names or ()]
    parts = np.split(public.parts(told, names), np.cumsum([len(shard.y) for shard in shards])[:-1])
    return [
        shard._replace(part=part, x=select(shard.x, own == part), y=shard.y[own == part], names=None)
        for shard, own in zip(shards, parts, strict=True)
        for part in np.unique(own).tolist()
    ]


def row_digests(split: Split) -> Iterator[bytes]:
    return (hashlib.sha256(x.tobytes() + y.tobytes()).digest() for x, y in zip(split.x, split.y, strict=True))


def data_digest(dataset: Dataset, config: Mapping[str, Any]) -> str:
    """Under a budget it leaves out the training rows, as their digest would confirm a guess at any one of them."""
    if config.get("epsilon") is None:
        return fingerprint(dataset)
    return f"{fingerprint(public_view(dataset))}+{len(dataset.train)}"

"""Reads the data of a run, chooses its task, and identifies it by digests."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from robustlr._checks import check_choice
from robustlr.data import (
    READING,
    Dataset,
    PublicSplit,
    Quantity,
    Reading,
    Shard,
    Split,
    Target,
    check_classes_are_public,
    check_declared,
    check_train_is_named,
    divided,
    fingerprint,
    lists_classes,
    people_in,
    public_view,
    read_for_model,
    read_source,
    select,
)
from robustlr.options import TEXT_READING, DataOptions, PrivacyOptions
from robustlr.tasks._own_classes import places_among, with_classes
from robustlr.tasks._registry import TASKS, task_of
from robustlr.tasks._task import Task

_NEEDS_TEXT_MODEL = "needs a text model as --model, such as google-bert/bert-base-uncased or distilbert/distilgpt2."


def load_task(options: DataOptions, stored: Mapping[str, Any] | None = None) -> tuple[Dataset, Task]:
    """A run's data and its task. Both are as its `stored` run.json says, if it has one. For text, see `load_text`."""
    options.refuse(TEXT_READING, _NEEDS_TEXT_MODEL)
    if stored:
        task = task_of(stored["data"])
        dataset = _load(options, task.takes_quantities, stored)
        # These take their classes from a model, and not from their data.
        adopts = stored.get("command") == "compress" or stored.get("earlier_runs_sha256")
        if adopts and dataset.classes != task.classes and places_among(task.classes, dataset.classes):
            dataset = with_classes(dataset, task.classes)
        return dataset, task
    if options.task is not None:
        check_choice("--task", options.task, TASKS)
        if TASKS[options.task].reads_text:
            raise ValueError(f"--task {options.task} {_NEEDS_TEXT_MODEL}")
        dataset, kind = _load(options, TASKS[options.task].takes_quantities), TASKS[options.task]
    else:
        dataset = _load(options, _is_quantity)
        kind = next(kind for kind in TASKS.values() if kind.takes_quantities == (dataset.target is not None))
    shown = (dataset.validation, dataset.test) if options.epsilon else (dataset.train,)
    return dataset, kind.for_data(dataset, np.concatenate([split.y for split in shown]))


def load_for_model(options: DataOptions, facts: Mapping[str, Any], usual_label: str | None = None) -> Dataset:
    """Pictures, arrays or a table, with or without labels, for the model whose description has `facts` as its `data`.

    A fact that is None is left to the data. `usual_label` is the column that held the labels in training.
    """
    options.refuse(TEXT_READING, "is for text models, and this is none. Leave it out.")
    quantity = _is_quantity if options.task is None else options.task in TASKS and TASKS[options.task].takes_quantities
    own = {name: getattr(options, name) for name in READING}
    return read_for_model(
        options.data,
        Reading(**own, stored=facts["preprocessing"], quantity=quantity),
        input_shape=facts["input_shape"],
        pixels=bool(facts["bounds"]) if facts["bounds"] or facts["input_shape"] else None,
        classes=facts["classes"],
        target=facts["target"] and facts["target"]["name"],
        usual_label=usual_label,
        validation=options.validation,
        seed=options.seed,
    )


def readable(dataset: Dataset, options: PrivacyOptions) -> Dataset:
    """What defaults, statistics and calibration may read. Under a budget that is no training row."""
    return public_view(dataset) if options.epsilon else dataset


def training_size(dataset: Dataset, options: PrivacyOptions) -> int:
    """How many of the options' `unit` there are to train on. Under a budget nothing may count them in another way."""
    people = dataset.train.people
    return len(np.unique(people)) if options.unit == "person" and people is not None else len(dataset.train)


def _is_quantity(target: Target) -> bool:
    return any(kind.suits(target) for kind in TASKS.values() if kind.takes_quantities)


def _load(options: DataOptions, quantity: Quantity, stored: Mapping[str, Any] | None = None) -> Dataset:
    """Under a budget, no row is held out unless it is declared public, and only those decide how rows are read."""
    source, facts = options.data, stored["data"] if stored else {}
    own = {name: getattr(options, name) for name in READING}
    reading = Reading(**own, stored=facts.get("preprocessing"), quantity=quantity)
    divide = functools.partial(
        divided, source, seed=options.seed, stored_classes=facts.get("classes", ()), quantity=quantity
    )
    if options.epsilon is None or source == "digits":
        return divide(read_source(source, reading), options.validation)
    by_name = stored is None or stored["splits_by_name"]
    public = PublicSplit(source, options.seed, bool(options.public_split), options.validation, by_name=by_name)
    shards = read_source(source, dataclasses.replace(reading, public=public))
    check_train_is_named(shards)
    if not stored:
        held_out = (shard.told_by for shard in shards if shard.told_by and shard.part != "train")
        check_declared(held_out, options.public_parts)
    dataset = divide(_cut(shards, public), 0, private=True)
    if dataset.classes and not lists_classes(shards):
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
    names = people_in(shards) if shards[0].names is None else [name for shard in shards for name in shard.names or ()]
    parts = np.split(public.parts(told, names), np.cumsum([len(shard.y) for shard in shards])[:-1])

    def piece(shard: Shard, part: str, rows: np.ndarray) -> Shard:
        people = None if shard.people is None else shard.people[rows]
        return shard._replace(part=part, x=select(shard.x, rows), y=shard.y[rows], names=None, people=people)

    pairs = zip(shards, parts, strict=True)
    return [piece(shard, part, own == part) for shard, own in pairs for part in np.unique(own).tolist()]


def row_digests(split: Split) -> Iterator[bytes]:
    columns = [column for column in (split.x, split.y, split.people) if column is not None]
    return (hashlib.sha256(b"".join(cell.tobytes() for cell in row)).digest() for row in zip(*columns, strict=True))


def data_digest(dataset: Dataset, options: PrivacyOptions) -> str:
    """Under a budget it leaves out the training rows, as their digest would confirm a guess at any one of them."""
    if options.epsilon is None:
        return fingerprint(dataset)
    return f"{fingerprint(public_view(dataset))}+{training_size(dataset, options)}"

"""Reads pictures, arrays and tables as the inputs of a model that exists already, with their labels if it can."""

import collections
import dataclasses
import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from robustlr._checks import check_integer, check_number
from robustlr.data._assemble import checked_together, class_indices, divided, meanings
from robustlr.data._cells import column_name
from robustlr.data._columns import choose_columns, choose_features
from robustlr.data._dataset import UNLABELLED, Dataset, Split
from robustlr.data._features import _VERSION, read_unlabelled
from robustlr.data._folders import Example, left_out, picture_shards, read_folder
from robustlr.data._idx import is_idx
from robustlr.data._inputs import is_words
from robustlr.data._labels import plain_label
from robustlr.data._listed import _lists
from robustlr.data._listed import _tables as tables_among
from robustlr.data._listing import Listing, list_pictures
from robustlr.data._lists import PictureList, is_mark
from robustlr.data._load import _are_filed, _are_strays, _tables, exists, holds_pictures, read_source
from robustlr.data._lookup import Lookup, are_stores, folder_part, part_told
from robustlr.data._marks import survey
from robustlr.data._npz import _check_size, is_archive_of_arrays, is_npz, read_arrays
from robustlr.data._numbers import number
from robustlr.data._pictures import for_pixels
from robustlr.data._source import PARTS, Quantity, Reading, Shard, Target, data_files, one_part, some
from robustlr.data._table_files import Files, code_page, data_tables, lacks_labels, read_tables
from robustlr.data._tables import first_columns, read_table, table_kind
from robustlr.data._tfds import PREFIX
from robustlr.options import MARKS
from robustlr.runtime import as_path

_FEWEST_EXAMPLES = 8
_PRETRAINING_CLASSES = 1000  # Sets of this size, such as ImageNet, name their folders by codes in the model's order.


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
    shards, labelled = _read(source, reading, classes or (), [usual_label, target])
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


# Which reader a source needs.


def _read(
    source: str | os.PathLike[str], reading: Reading, classes: Sequence[str], labels: list[str | None]
) -> tuple[list[Shard], bool]:
    """The shards, and whether they have labels. `labels` are the columns in which a table may have them."""
    is_named = source == "digits" or (isinstance(source, str) and source.startswith(PREFIX))
    if is_named or reading.label is not None or not exists(source):
        return read_source(source, reading), True
    path, kind = as_path(source), (reading.stored or {}).get("kind")
    if archives := _archives(path):
        shards = _bare_arrays(path, archives, reading)
        return shards or read_source(source, reading), not shards
    if path.is_dir() and data_files(path, is_idx):
        return read_source(source, reading), True
    if path.is_dir() and kind != "table" and (found := _read_pictures(list_pictures(path), reading, classes)):
        return found
    if kind == "table" and path.is_dir() and not _tables(path):
        raise ValueError(f"This model takes a table, and {str(path)!r} holds none. Give one with the model's columns.")
    tables = _tables(path) if path.is_dir() or table_kind(path) else []
    if not tables or (kind != "table" and holds_pictures(os.fspath(source), reading)):
        return read_source(source, reading), True
    if kind == "picture":
        raise ValueError(
            f"This model takes pictures, and {str(path)!r} holds a table that names none. Give the pictures' folder, "
            "or an .npz file."
        )
    features = [feature["name"] for feature in (reading.stored or {}).get("features", ())]
    columns = [name for name in map(column_name, filter(None, [*labels, "label"])) if name not in features]
    if label := next((name for name in columns if _has_labels(tables, name, reading.encoding)), None):
        return read_source(source, dataclasses.replace(reading, label=label)), True
    return _bare_rows(tables, features, columns, reading), False


def _archives(path: Path) -> Files:
    if not path.is_dir():
        return [(path, set())] if not table_kind(path) and (is_npz(path) or is_archive_of_arrays(path)) else []
    files = data_files(path, is_npz)
    return [] if files and _are_strays(path, files) else files


def _read_pictures(listing: Listing, reading: Reading, classes: Sequence[str]) -> tuple[list[Shard], bool] | None:
    """None if there are no pictures, or they only lie beside the tables that are the data."""
    if not listing.pictures:
        return None
    folder, count = listing.folder, _count_classes(listing.pictures, classes)
    tables = tables_among(listing)
    lists = _lists(folder, tables, Lookup(listing.pictures), reading, needed=count < 2) if tables else []
    if not (reading.stored or _are_filed(folder, listing, reading) or any(not each.numbered for each in lists)):
        return None
    if count > 1 or any(map(_offers_labels, lists)):
        return read_source(folder, reading), True
    return (read_folder(listing, reading), True) if count else (_bare_pictures(listing, reading), False)


def _offers_labels(listed: PictureList) -> bool:
    """Whether it has a column of labels, or one of 0 and 1 for each class."""
    if listed.known_label() or len(listed.others) < 2:
        return bool(listed.others)
    cells = next(listed.table.blocks(listed.others))[1].text.to_pylist()
    return 2 * sum(is_mark(cell or "") for cell in cells) > len(cells)


def _count_classes(pictures: list[str], classes: Sequence[str]) -> int:
    """How many classes the folders stand for. A lone folder is one only if the model has a class of its name."""
    sizes = collections.Counter(os.path.dirname(name) for name in pictures)
    known = {_spelling(step) for folder in sizes for step in folder.split("/")} & set(map(_spelling, classes))
    inner = _unwrapped(list(sizes))
    names = {steps[0] for steps in inner.values() if steps}
    if all(map(part_told, names)):
        names = {next((step for step in steps if not part_told(step)), "") for steps in inner.values()} - {""}
    if len(known) > 1 and len(sizes) > 1:
        return len(known)
    if len(names) > 1 and not are_stores(names):
        loose = sum(size for folder, size in sizes.items() if not inner[folder])
        return len(names) if 2 * loose < len(pictures) else 0
    named = sum(size for folder, size in sizes.items() if _spelling(os.path.basename(folder)) in known)
    return int(2 * named > len(pictures))


def _unwrapped(folders: list[str]) -> dict[str, list[str]]:
    """The steps of each folder's path, less those that all share."""
    paths = {folder: folder.split("/") if folder else [] for folder in folders}
    levels = zip(*filter(None, paths.values()), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    return {folder: steps[shared:] for folder, steps in paths.items()}


def _has_labels(files: Files, label: str, encoding: str | None) -> bool:
    """A column that is empty throughout holds none."""
    having = (
        file for file, _ in data_tables(files, {label}, encoding) if label in first_columns(file, {label}, encoding)
    )
    return not all(lacks_labels(read_table(file, {label}, encoding=encoding), {"test"}, label, True) for file in having)


# Sources with no labels.


def _bare(part: str | None, x: Any, origin: str, preprocessing: dict[str, Any] | None, notes: Sequence[str]) -> Shard:
    return Shard(part, x, np.full(x.shape[:1], UNLABELLED, np.int32), origin, None, preprocessing, tuple(notes))


def _bare_arrays(source: Path, files: Files, reading: Reading) -> list[Shard]:
    """None of them, if any file has labels."""
    reading.check_only("arrays")
    _check_size(source, [file for file, _ in files])
    shards = []
    for file, parts in files:
        arrays, names = read_arrays(file)
        if any(name.startswith("y") for name in arrays):
            return []
        if not (inputs := [name for name in arrays if name.startswith("x")]):
            raise ValueError(
                f"{str(file)!r} must hold the inputs as the array x, or as x_train and x_test; got "
                f"{', '.join(names) or 'none'}. Save them with numpy.savez(file, x=inputs)."
            )
        unused = [name for name in names if name.lower() not in arrays]
        note = "The arrays have no y, so there are no labels." + f" Left out: {some(unused)}." * bool(unused)
        for name in sorted(inputs):
            part = one_part(file, parts) if name == "x" else PARTS[name.removeprefix("x_")]
            shards.append(_bare(part, arrays[name], f"{name} of {str(file)!r}", None, [note]))
    return shards


def _bare_pictures(listing: Listing, reading: Reading) -> list[Shard]:
    reading.check_only("a folder of pictures", "image_size", "stream", "ignore", "encoding")
    listing.check_none_is_lost()
    inner = _unwrapped(list(set(map(os.path.dirname, listing.pictures))))
    parts = {folder: folder_part("/".join(steps))[0] for folder, steps in inner.items()}
    examples = [Example(name, "0", parts[os.path.dirname(name)]) for name in listing.pictures]
    strays = [example.name for example in examples if not example.part] if "train" in parts.values() else []
    notes = (
        "No folders or table give the pictures classes, so there are no labels.",
        *left_out(strays, "as in no split's folder", reading),
        *left_out(listing.others, "as no pictures", reading),
    )
    return picture_shards(listing.folder, [each for each in examples if each.part or not strays], reading, notes)


def _bare_rows(files: Files, features: list[str], labels: list[str], reading: Reading) -> list[Shard]:
    reading.check_only("a table", "ignore", "include", "decimal", "encoding")
    chosen = data_tables(files, features, reading.encoding)
    preprocessing, notes = (reading.stored, []) if reading.stored else _plain_numbers(chosen, labels[0], reading)
    lacking = f"No column {labels[0]} holds labels" if labels else "No column holds labels"
    notes = [f"{lacking}, so there are none. --label names their column.", *notes]
    xs = []
    for file, _ in chosen:
        _, x, told = read_unlabelled(file, preprocessing, encoding=reading.encoding, decimal=reading.decimal)
        xs.append(x)
        notes += told
    if others := [file.name for file, parts in files if (file, parts) not in chosen]:
        notes.append(f"Left out, as no rows or in another format: {some(others)}.")
    return [
        _bare(one_part(file, parts), x, f"the rows of {str(file)!r}", preprocessing, notes)
        for (file, parts), x in zip(chosen, xs, strict=True)
    ]


def _plain_numbers(files: Files, label: str, reading: Reading) -> tuple[dict[str, Any], list[str]]:
    """The `preprocessing` that gives a model each column as it is, and notes."""
    tables = read_tables([file for file, _ in files], (), reading.encoding, private=False)
    for table in tables:
        numbered = table.columns == list(map(str, range(len(table.columns))))  # As pandas names them.
        if not numbered and all(any(number(name, mark) is not None for mark in MARKS) for name in table.columns):
            raise ValueError(f"{str(table.path)!r} has no header. Add a first line that names the columns.")
    first, rows = tables[0], [np.ones(len(table), bool) for table in tables]
    names, notes = choose_columns(first, tables, None, rows, label, reading)
    features = choose_features(tables, names, [survey(table, names) for table in tables], None, reading.decimal)
    if words := [feature["name"] for feature in features if is_words(feature)]:
        raise ValueError(
            f"{str(first.path)!r} has words in {some(words):.200}, and the model does not say how to read them. Write "
            "them as the numbers that it was trained on, leave them out with --ignore, or name the labels with --label."
        )
    preprocessing = {"kind": "table", "version": _VERSION, "features": features, "delimiter": first.delimiter}
    preprocessing |= {"encoding": code_page(tables), "new_words": False}
    return preprocessing, [f"The inputs are these columns, in this order: {some(names, 8)}.", *notes]


# Splits and labels.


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
    foreign = len(own) < _PRETRAINING_CLASSES <= len(classes) and own == _numbered(len(own))
    places = [UNLABELLED] * len(own) if foreign else _by_name(own, classes)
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


def _by_name(own: tuple[str, ...], classes: tuple[str, ...]) -> list[int]:
    """For each of `own`, the class of that name, or else the only one that is spelt alike."""
    if own == classes:
        return list(range(len(own)))
    found = collections.defaultdict(list)
    for place, name in enumerate(classes):
        found["exact", name].append(place)
        found["alike", _spelling(name)].append(place)
    options = ((found["exact", name] or found["alike", _spelling(name)]) for name in own)
    return [places[0] if len(places) == 1 else UNLABELLED for places in options]


def _by_place(own: tuple[str, ...], classes: tuple[str, ...], *, named: bool) -> list[int] | None:
    """The classes' indices, where one side only numbers them. `named` says that some labels are classes' names."""
    indices = _numbered(len(classes))
    if len(own) == len(classes) and (indices in (own, classes) or len(own) >= _PRETRAINING_CLASSES):
        return list(range(len(own)))
    return list(map(int, own)) if not named and set(own) <= set(indices) else None


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def _spelling(name: str) -> str:
    return plain_label(name.removeprefix("LABEL_").replace("_", " ")).casefold()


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

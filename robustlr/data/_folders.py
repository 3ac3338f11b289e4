"""Reads a folder of pictures, with a subfolder for each class."""

import collections
import hashlib
import os
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

import numpy as np

from robustlr.data._labels import check_class_count, class_names
from robustlr.data._listing import Listing, printable
from robustlr.data._picture_files import Picture
from robustlr.data._picture_sets import read_pictures
from robustlr.data._pictures import crops
from robustlr.data._source import PARTS, Reading, Shard, parts_named, some
from robustlr.data._stream import select

_LAYOUT = (
    "Expected a folder for each class, as in photos/cat/1.jpg, or photos/train/cat/1.jpg beside photos/test/; or a "
    "table of the pictures' names and labels, such as train.csv."
)


class Example(NamedTuple):
    """A picture's path within its source, its label, the `place` of that in a table, and the rest as in `Shard`."""

    name: str
    label: str
    part: str | None = None
    told_by: str | None = None
    place: str | None = None
    person: str | None = None


def read_folder(listing: Listing, reading: Reading) -> list[Shard]:
    reading.check_only("a folder of pictures", "image_size", "stream")
    listing.check_none_is_lost(rarer=not crops(reading.stored))
    examples = class_folders(listing.folder, listing.pictures)
    if not crops(reading.stored) and (splits := named_as_splits({example.label for example in examples})):
        raise ValueError(f"{some(splits)} of {str(listing.folder)!r} are splits, and not classes. {_LAYOUT}")
    used = {example.name for example in examples}
    strays = [name for name in listing.pictures if name not in used] + listing.others
    notes = left_out(strays, "as no picture of a class", reading)
    return picture_shards(listing.folder, examples, reading, notes)


def named_as_splits(classes: set[str]) -> list[str]:
    """Such as train_images and test_images. Among many classes, a train and a test_tube are no splits."""
    named = {name: told for name in classes if (told := parts_named(Path(name)))}
    return sorted(named) if len(set().union(*named.values())) > 1 and 2 * len(named) > len(classes) else []


def left_out(names: list[str], reason: str, reading: Reading) -> tuple[str, ...]:
    """The note on files that are not used. Under a budget it may not tell whether there are any."""
    if reading.public:
        return (f"Under --epsilon, the files that are left out {reason} are not named.",)
    return (f"Left out, {reason}: {some(list(map(printable, names)))}.",) if names else ()


def picture_shards(folder: Path, examples: list[Example], reading: Reading, notes: tuple[str, ...]) -> list[Shard]:
    """One shard for each file or folder that tells a part. Pictures of any layout have one rule for labels."""
    members: dict[tuple[str | None, str | None], list[int]] = {}
    for number in sorted(range(len(examples)), key=lambda number: examples[number].part or ""):
        members.setdefault((examples[number].part, examples[number].told_by), []).append(number)
    people = None if reading.person_column is None else np.array([example.person for example in examples], object)
    names, public = [example.person or example.name.rpartition("/")[2] for example in examples], None
    if reading.public:
        order = np.concatenate(list(members.values()))
        public = order[reading.public([examples[n].part for n in order], [names[n] for n in order])]
    labels = _as_before(examples) if crops(reading.stored) else _labels(folder, examples, public)

    def picture(number: int) -> Picture:
        return Picture(path := folder / examples[number].name, repr(str(path)))

    digest = hashlib.sha256(os.fsencode("\0".join(example.name for example in examples))).hexdigest()
    x, preprocessing, told = read_pictures(picture, len(examples), public, reading, digest, channels=3)
    return [
        Shard(
            part,
            select(x, np.array(own)),
            labels[own],
            f"the pictures of {str(folder / (told_by or ''))!r}",
            None,
            preprocessing | {"source": "folder"},
            (*told, *notes),
            told_by,
            [names[number] for number in own],
            people=None if people is None else people[own],
        )
        for (part, told_by), own in members.items()
    ]


def class_folders(folder: Path, pictures: list[str]) -> list[Example]:
    """The pictures that lie in a folder of a class, with its name as their label."""
    paths = {name: name.split("/") for name in pictures}
    depth = 0  # Of folders that only wrap the rest, as unpacked archives have.
    while len(tops := _folders(paths, depth)) == 1 and _folders(paths, depth + 1) and min(tops).lower() not in PARTS:
        depth += 1
    paths = {name: path for name, path in paths.items() if len(path) > depth + 1}
    if not paths:
        raise ValueError(f"The pictures of {str(folder)!r} are in no subfolder, so they have no class. {_LAYOUT}")
    parts = _split_folders(paths, depth)
    if not parts:
        if all(top.lower() in PARTS for top in tops):
            raise ValueError(f"The splits of {str(folder)!r} have no subfolders, so they have no classes. {_LAYOUT}")
        return [Example(name, path[depth]) for name, path in paths.items()]
    if unknown := sorted(tops - set(parts)):
        raise ValueError(f"Cannot tell which split {unknown[0]!r} of {str(folder)!r} is. Name it train, val or test.")
    # An unpacked archive may have its folder twice, as in seg_train/seg_train/.
    wrapped = {top for top in tops if {path[depth + 1] for path in paths.values() if path[depth] == top} == {top}}
    paths = {name: path[depth + (path[depth] in wrapped) :] for name, path in paths.items()}
    paths = {name: path for name, path in paths.items() if len(path) > 2}
    if unlabelled := sorted(tops - _folders(paths, 0)):
        raise ValueError(f"The pictures in {unlabelled[0]!r} of {str(folder)!r} have no class. Move that folder away.")
    return [
        Example(name, path[1], parts[path[0]], "/".join(name.split("/")[: depth + 1])) for name, path in paths.items()
    ]


def _split_folders(paths: dict[str, list[str]], depth: int) -> dict[str, str]:
    """The part of each folder that is named like one, as `train` and `test_set` are. Empty if they are classes."""
    named = {top: min(told) for top in _folders(paths, depth) if len(told := parts_named(Path(top))) == 1}
    # A class may be called train or test_tube, but then it holds its pictures directly, or is the only such name.
    nested = {path[depth] for path in paths.values() if len(path) > depth + 2} & set(named)
    return named if len({named[top] for top in nested}) > 1 or any(top.lower() in PARTS for top in nested) else {}


def _folders(paths: dict[str, list[str]], depth: int) -> set[str]:
    return {path[depth] for path in paths.values() if len(path) > depth + 1}


def _labels(folder: Path, examples: list[Example], public: np.ndarray | None) -> np.ndarray:
    """Whole numbers become such, so that 10 comes after 9. macOS takes the accents of names apart."""
    labels = [unicodedata.normalize("NFC", printable(example.label)) for example in examples]

    def where(label: str) -> str:
        example = examples[labels.index(label)]
        return example.place or repr(str(folder / example.name))

    check_class_count(len(counts := collections.Counter(labels)), repr(str(folder)))
    names = class_names(counts, where, None if public is None else {labels[number] for number in public})
    whole = all(re.fullmatch("0|[1-9][0-9]{0,17}", name) for name in names.values())
    return np.array([names[label] for label in labels], np.int64 if whole else str)


def _as_before(examples: list[Example]) -> np.ndarray:
    """The labels of a stored run whose pictures are of version 1."""
    labels = [unicodedata.normalize("NFC", example.label.encode(errors="replace").decode()) for example in examples]
    return np.array(labels, np.int64 if all(re.fullmatch("0|[1-9][0-9]*", label) for label in labels) else str)

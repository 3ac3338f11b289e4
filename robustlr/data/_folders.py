"""Reads a folder of pictures, with a subfolder for each class."""

import hashlib
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from robustlr.data._bucket import in_bucket, names_in
from robustlr.data._pictures import SUFFIXES, UNREADABLE_SUFFIXES, choose_size, read_picture, recipe
from robustlr.data._source import PARTS, Reading, Shard, natural, parts_named, some
from robustlr.data._stream import Stream, held, select

_CLUTTER = {"__macosx", "@eadir", "thumbs.db", "desktop.ini"}
_LAYOUT = "Expected a folder for each class, as in photos/cat/1.jpg, or photos/train/cat/1.jpg beside photos/test/."


def list_pictures(folder: Path) -> tuple[list[str], list[str]]:
    """The pictures at any depth, and the other files that are not hidden: relative, and in their natural order."""
    found = names_in(folder, deep=True) if in_bucket(folder) else _local_files(folder, "", frozenset())
    names = [name for name in found if not any(map(_is_hidden, name.split("/")))]
    pictures = sorted((name for name in names if _suffix(name) in SUFFIXES), key=lambda name: (natural(name), name))
    return pictures, sorted(name for name in names if _suffix(name) not in SUFFIXES)


def check_none_is_lost(folder: Path, pictures: list[str], others: list[str]) -> None:
    """Refuses pictures of kinds that cannot be read, unless each has a copy beside it that can."""
    stems = {os.path.splitext(name)[0] for name in pictures}
    if lost := [n for n in others if _suffix(n) in UNREADABLE_SUFFIXES and os.path.splitext(n)[0] not in stems]:
        raise ValueError(
            f"{str(folder)!r} has pictures that cannot be read: {some(lost)}. Convert them to JPEG or PNG."
        )


def read_folder(folder: Path, pictures: list[str], others: list[str], reading: Reading) -> list[Shard]:
    reading.check_only("a folder of pictures", "image_size", "stream")
    check_none_is_lost(folder, pictures, others)
    places = _places(folder, pictures)
    names, (parts, labels) = list(places), map(np.array, zip(*places.values(), strict=True))

    def picture(number: int) -> tuple[Path, str]:
        return folder / names[number], repr(str(folder / names[number]))

    size, notes = choose_size(len(names), picture, reading.image_size)
    if strays := [name for name in pictures if name not in places] + others:
        notes += (f"Left out, as no picture of a class: {some(strays)}.",)
    shape, digest = (*size, 3), hashlib.sha256(os.fsencode("\0".join(names))).hexdigest()
    everything = Stream(lambda number: read_picture(*picture(number), shape), np.arange(len(names)), shape, digest)
    x = held(everything, reading.stream)
    if all(label.isascii() and label.isdecimal() and label == str(int(label)) for label in set(labels)):
        labels = labels.astype(np.int64)  # So that 10 comes after 9.
    return [
        Shard(
            part or None,
            select(x, parts == part),
            labels[parts == part],
            f"the {part or 'class'} folders of {str(folder)!r}",
            None,
            recipe(*shape) | {"source": "folder"},
            notes,
        )
        for part in sorted(set(parts.tolist()))
    ]


def _local_files(place: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
    if (real := place.resolve()) in above:  # A link to a folder that holds it.
        return
    try:
        visible = [entry for entry in os.scandir(place) if not _is_hidden(entry.name)]
    except OSError as error:
        raise ValueError(f"Cannot list {str(place)!r}: {error.strerror}.") from None
    for entry in visible:
        if entry.is_dir():
            yield from _local_files(Path(entry), f"{prefix}{entry.name}/", above | {real})
        else:
            yield prefix + entry.name


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def _places(folder: Path, pictures: list[str]) -> dict[str, tuple[str, str]]:
    """The part, which may be empty, and the class of each picture that has a class."""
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
        return {name: ("", _class_name(path[depth])) for name, path in paths.items()}
    if unknown := sorted(tops - set(parts)):
        raise ValueError(f"Cannot tell which split {unknown[0]!r} of {str(folder)!r} is. Name it train, val or test.")
    # An unpacked archive may have its folder twice, as in seg_train/seg_train/.
    wrapped = {top for top in tops if {path[depth + 1] for path in paths.values() if path[depth] == top} == {top}}
    paths = {name: path[depth + (path[depth] in wrapped) :] for name, path in paths.items()}
    paths = {name: path for name, path in paths.items() if len(path) > 2}
    if unlabelled := sorted(tops - _folders(paths, 0)):
        raise ValueError(f"The pictures in {unlabelled[0]!r} of {str(folder)!r} have no class. Move that folder away.")
    return {name: (parts[path[0]], _class_name(path[1])) for name, path in paths.items()}


def _split_folders(paths: dict[str, list[str]], depth: int) -> dict[str, str]:
    """The part of each folder that is named like one, as `train` and `test_set` are. Empty if they are classes."""
    named = {top: min(told) for top in _folders(paths, depth) if len(told := parts_named(Path(top))) == 1}
    # A class may be called train or test_tube, but then it holds its pictures directly, or is the only such name.
    nested = {path[depth] for path in paths.values() if len(path) > depth + 2} & set(named)
    return named if len({named[top] for top in nested}) > 1 or any(top.lower() in PARTS for top in nested) else {}


def _folders(paths: dict[str, list[str]], depth: int) -> set[str]:
    return {path[depth] for path in paths.values() if len(path) > depth + 1}


def _class_name(name: str) -> str:
    """The same whether or not macOS has taken its accents apart."""
    return unicodedata.normalize("NFC", name.encode(errors="replace").decode())


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()

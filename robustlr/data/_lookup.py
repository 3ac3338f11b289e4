"""Finds the picture that a cell of a table names."""

import collections
import contextlib
import itertools
import os
import re
import unicodedata
from collections.abc import Collection
from pathlib import Path

from robustlr.data._listing import Listing, is_hidden, list_pictures, listing_of, suffix
from robustlr.data._picture_files import SUFFIXES
from robustlr.data._source import PARTS
from robustlr.runtime import entries, in_bucket

_STORES = re.compile(r"(image|img|photo|picture|pic|mask|part|fold|shard|figure|plot|output|result)s?|batch|data")
_TABLES_FOLDER = re.compile(r"(annotation|label|list|split|csv|meta|metadata)s?", re.IGNORECASE)
_NOT_EXAMPLES = re.compile(r"mask|segmentation|thumb|ground.?truth", re.IGNORECASE)
_PEEKED_FOLDERS, _PEEKED_ENTRIES = 16, 256


class Lookup:
    """Pictures by the names that tables give them: with or without folders, the extension, or leading zeros."""

    def __init__(self, pictures: list[str]) -> None:
        self._by_ending: dict[tuple[str, ...], list[str]] = collections.defaultdict(list)
        for picture in pictures:
            steps = _steps(picture)
            for ending in {steps[-1:], steps[-2:]}:
                self._by_ending[ending].append(picture)
        self._parts = {folder: folder_part(folder)[0] for folder in {os.path.dirname(name) for name in pictures}}
        self._present = set(self._parts.values())

    def candidates(self, cell: str, home: str, part: str | None) -> list[str]:
        """The pictures that fit `cell` best, for a row of `part` in a table that lies in the folder `home`."""
        steps = _steps(cell)
        if len(steps) < 2 or not (found := self._by_ending.get(steps[-2:], [])):
            found = self._by_ending.get(steps[-1:], [])
            if part and part in self._present:  # Splits often number their files alike.
                found = [name for name in found if self._parts[os.path.dirname(name)] in (part, None)]
        if len(found) < 2:
            return found
        base = cell.replace("\\", "/").strip().rpartition("/")[2]

        def fit(picture: str) -> tuple[int, ...]:
            folder, _, name = picture.rpartition("/")
            shared = sum(a == b for a, b in zip(reversed(steps), reversed(_steps(picture)), strict=False))
            exact = (name == base) + (os.path.splitext(name)[0] == _stem(base))
            own = self._parts[folder] == (part or "train")
            return shared, f"{folder}/".startswith(home), own, not _NOT_EXAMPLES.search(folder), exact

        best = max(fits := list(map(fit, found)))
        return [picture for picture, each in zip(found, fits, strict=True) if each == best]


def folder_part(folder: str) -> tuple[str | None, str | None]:
    """The part that the outermost such folder of a path tells, and the path to that."""
    steps = folder.split("/")
    for depth, step in enumerate(steps):
        if part := part_told(step):
            return part, "/".join(steps[: depth + 1])
    return None, None


def part_told(name: str) -> str | None:
    """As in train_images or trainLabels.csv. A name that tells several tells none."""
    parts = {PARTS.get(word.lower()) for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)} - {None}
    return parts.pop() if len(parts) == 1 else None


def are_stores(folders: Collection[str]) -> bool:
    """Whether names tell only where pictures are kept, as images_part_1 and images_part_2 do, but not with_mask."""
    names = [re.findall("[a-z]+", folder.lower()) for folder in folders]
    rests = {tuple(word for word in words if not _STORES.fullmatch(word)) for words in names}
    return len(rests) == 1 and all(any(map(_STORES.fullmatch, words)) for words in names)


def pictures_near(table: Path) -> Listing:
    """Those beside a table, and in the neighbouring folders that a glance shows to hold some.

    The table may lie anywhere, so a neighbour that cannot be listed is passed over.
    """
    home = table.parent if in_bucket(table) else table.absolute().parent
    root, names = home.parent if _TABLES_FOLDER.fullmatch(home.name) else home, []
    with contextlib.suppress(OSError):
        for entry in entries(root):
            if is_hidden(entry.name):
                continue
            if suffix(entry.name) in SUFFIXES:
                names.append(entry.name)
            elif _may_hold_pictures(entry):
                with contextlib.suppress(ValueError):
                    names += [f"{entry.name}/{name}" for name in list_pictures(entry).pictures]
    return listing_of(root, names)


def _may_hold_pictures(folder: Path) -> bool:
    if in_bucket(folder):
        return not folder.suffix and bool(are_stores([folder.name]) or part_told(folder.name))
    waiting = [os.fspath(folder)]
    for _ in range(_PEEKED_FOLDERS):
        with contextlib.suppress(OSError), os.scandir(waiting.pop()) as found:
            for entry in itertools.islice(found, _PEEKED_ENTRIES):
                if suffix(entry.name) in SUFFIXES:
                    return True
                if entry.is_dir() and not is_hidden(entry.name):
                    waiting.append(entry.path)
        if not waiting:
            break
    return False


def _steps(path: str) -> tuple[str, ...]:
    *folders, name = unicodedata.normalize("NFC", path).casefold().strip().replace("\\", "/").split("/")
    number = re.fullmatch(r"([0-9]+)(\.0+)?", stem := _stem(name))  # As a spreadsheet leaves it.
    return *(step for step in folders if step not in ("", ".")), (number[1].lstrip("0") or "0") if number else stem


def _stem(name: str) -> str:
    return os.path.splitext(name)[0] if suffix(name) in SUFFIXES or suffix(name) == ".dcm" else name

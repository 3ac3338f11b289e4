"""Lists the pictures below a folder."""

import collections
import os
from pathlib import Path
from typing import NamedTuple

from robustlr.data._picture_files import SUFFIXES
from robustlr.data._source import natural, some
from robustlr.runtime import in_bucket, names_in

_CLUTTER = {"__macosx", "@eadir", "thumbs.db", "desktop.ini"}
_UNREADABLE = {".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".dcm"}
_RARER = {".orf", ".raf", ".rw2", ".jp2", ".j2k", ".exr", ".tga", ".pbm", ".pnm", ".pfm", ".apng", ".mpo"}
_MOST_ENTRIES = 4_000_000
_DEEPEST = 32
_MOST_VISITS = 8


class Listing(NamedTuple):
    """A folder's pictures in their natural order, and its other files that are not hidden: at any depth, relative."""

    folder: Path
    pictures: list[str]
    others: list[str]

    def check_none_is_lost(self, *, rarer: bool = True) -> None:
        """Refuses pictures of kinds that cannot be read, unless each has a copy beside it that can."""
        stems, kinds = {os.path.splitext(name)[0] for name in self.pictures}, _UNREADABLE | (_RARER if rarer else set())
        if lost := [name for name in self.others if suffix(name) in kinds and os.path.splitext(name)[0] not in stems]:
            raise ValueError(
                f"{str(self.folder)!r} has pictures that cannot be read: {some(lost)}. Convert them to JPEG or PNG."
            )


def list_pictures(folder: Path) -> Listing:
    if not in_bucket(folder):
        return listing_of(folder, _local_files(folder))
    _check_count(folder, len(found := names_in(folder, deep=True)))
    return listing_of(folder, [name for name in found if not any(map(is_hidden, name.split("/")))])


def listing_of(folder: Path, names: list[str]) -> Listing:
    pictures = sorted((name for name in names if suffix(name) in SUFFIXES), key=lambda name: (natural(name), name))
    return Listing(folder, pictures, sorted(name for name in names if suffix(name) not in SUFFIXES))


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def printable(name: str) -> str:
    """A file's name, with the bytes that are not UTF-8 as escapes."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _local_files(folder: Path) -> list[str]:
    files: list[str] = []
    visits: collections.Counter[Path] = collections.Counter()

    def visit(prefix: str, above: tuple[Path, ...]) -> None:
        if (real := (place := folder / prefix).resolve()) in above:  # A link to a folder that holds it.
            return
        visits[real] += 1
        if len(above) > _DEEPEST:
            raise ValueError(f"{str(folder)!r} has folders over {_DEEPEST} deep, in {prefix!r:.80}. Move them away.")
        if visits[real] > _MOST_VISITS:
            raise ValueError(f"Links in {str(folder)!r} reach {str(real)!r} over {_MOST_VISITS} times. Remove them.")
        below: list[str] = []
        try:
            with os.scandir(place) as found:
                for entry in found:
                    if not is_hidden(entry.name):
                        (below if entry.is_dir() else files).append(prefix + entry.name)
                        _check_count(folder, len(files) + len(below) + len(visits))
        except OSError as error:
            raise ValueError(f"Cannot list {str(place)!r}: {error.strerror}.") from None
        for name in below:
            visit(f"{name}/", (*above, real))

    visit("", ())
    return files


def _check_count(folder: Path, count: int) -> None:
    if count > _MOST_ENTRIES:
        raise ValueError(
            f"{str(folder)!r} holds over {_MOST_ENTRIES:,} files and folders. Name a smaller one, or prepare the "
            "pictures as a TFDS data set."
        )

"""What every reader takes and gives, and how the names of files tell their split."""

import contextlib
import dataclasses
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from robustlr.runtime import entries

PARTS = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "dev": "dev",
    "test": "test",
    "testing": "test",
}
READING = "image_size", "stream", "label", "ignore", "include", "decimal", "encoding", "person_column"

Names = Sequence[str] | np.ndarray | None  # Of each row's person, or else of its file. Rows of one name stay together.
# From the part and the name of each row of a source, a mask of those that are public.
PublicRows = Callable[[Sequence[str | None], Names], np.ndarray]


class Target(NamedTuple):
    """A target whose values are numbers, which may stand for classes or be a quantity.

    Attributes:
        name: That of its column or its array.
        counts: How many rows have each value. Under a privacy budget, only public rows count.
        of_table: Whether each input is a flat row of features.
    """

    name: str
    counts: dict[float, int]
    of_table: bool


# Whether to read the target as a quantity, or the rule that decides it for a target of numbers.
Quantity = bool | Callable[[Target], bool]


@dataclasses.dataclass(frozen=True)
class Reading:
    """The options of `load` that some readers take, and what a run adds to them.

    Attributes:
        public: Under a privacy budget. Only the rows that it picks may decide shapes, columns, notes and
            `preprocessing`. A reader calls it once, on all rows in the order of the shards that it returns.
        stored: The `preprocessing` of a stored run. The reader follows it, whatever a new run would choose.
    """

    image_size: int | None = None
    stream: bool | None = None
    label: str | None = None
    ignore: tuple[str, ...] | None = None
    include: tuple[str, ...] | None = None
    decimal: str | None = None
    encoding: str | None = None
    person_column: str | None = None
    public: PublicRows | None = None
    stored: dict[str, Any] | None = None
    quantity: Quantity = False

    @property
    def names_columns(self) -> bool:
        """Whether the options ask for labelled rows, and so for a table where there is a choice."""
        return self.label is not None or self.person_column is not None

    def check_only(self, what: str, *taken: str) -> None:
        if self.person_column is not None and "person_column" not in taken:
            raise lacks_people(what)
        for name in READING:
            if getattr(self, name) is not None and name not in taken:
                raise ValueError(f"--{name.replace('_', '-')} has no meaning for {what}. Leave it out.")


def lacks_people(what: str) -> ValueError:
    return ValueError(
        f"--person-column cannot be read from {what}. Give a table, pictures that a table lists, or .npz files with "
        "an array of that name."
    )


class Shard(NamedTuple):
    """Some inputs and labels.

    Attributes:
        x: An array, or a `Stream`.
        origin: Where they are, for messages.
        preprocessing, notes: As in `Dataset`.
        told_by: The file or folder whose name told the `part`, relative to the source.
        names: Those that were given to `Reading.public`.
        target: The name of `y`, if it has been read as a quantity.
        people: The name of each example's person.
    """

    part: str | None
    x: Any
    y: np.ndarray
    origin: str
    classes: np.ndarray | None
    preprocessing: dict[str, Any] | None = None
    notes: tuple[str, ...] = ()
    told_by: str | None = None
    names: Sequence[str] | None = None
    target: str | None = None
    people: np.ndarray | None = None


def discreetly(public: PublicRows | None) -> contextlib.AbstractContextManager[object]:
    """Under a budget, a library's warning of an odd cell or tag would tell of a private row."""
    return warnings.catch_warnings(action="ignore") if public else contextlib.nullcontext()


def data_files(path: Path, wanted: Callable[[Path], bool]) -> list[tuple[Path, set[str]]]:
    """A folder's files in their natural order, each with the parts that its name tells."""
    folders = [path, *(child for child in entries(path) if child.name.lower() in PARTS and child.is_dir())]
    files = [f for folder in folders for f in entries(folder) if wanted(f) and f.name[0] != "."]
    files.sort(key=lambda f: natural(f.relative_to(path).as_posix()))
    return [(file, parts_named(file.relative_to(path))) for file in files]


def natural(name: str) -> str:
    """A key that sorts 2 before 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name)


def parts_named(relative: Path) -> set[str]:
    words = re.findall(r"[a-z]+", relative.as_posix().lower())
    return {PARTS[word] for word in words if word in PARTS}


def one_part(path: Path, parts: set[str]) -> str | None:
    if len(parts) > 1:
        raise ValueError(f"The name {str(path)!r} must tell one split, got {' and '.join(sorted(parts))}. Rename it.")
    return min(parts, default=None)


def some(names: list[Any], most: int = 4) -> str:
    return ", ".join(map(str, names[:most])) + (f" and {len(names) - most:,} more" if len(names) > most else "")

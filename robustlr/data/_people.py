"""The one rule by which every reader tells people apart.

Taking one person for two, or two for one, would weaken a guarantee in silence. So spellings that are surely one name
are merged, and anything doubtful is refused.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from robustlr.data._cells import column_name
from robustlr.data._labels import marks_missing, plain_label
from robustlr.data._tables import Table, cells

_UNNAMED = ""  # The person of a held-out row whose file has no such column.
_NOBODY = re.compile(r"[\W_]*|none|unknown|.*[\x00-\x1f].*", re.IGNORECASE)
_REFORMATTED = re.compile(r"\d([.,]\d+)?[eE]\+\d+|[1-9]\d{0,2}[.,]000")
_DIGITS = re.compile(r"(\d+|\d{1,3}(?:[.,' ]\d{3})+)(?:[.,]0{1,2})?")


def person_name(value: Any) -> str:
    """A cell as a name, with `7`, ` 7 ` and `7.0` alike."""
    if not isinstance(value, str) or marks_missing(name := plain_label(value)) or _NOBODY.fullmatch(name):
        raise TypeError("the name or number of one person")
    if _REFORMATTED.fullmatch(value.strip()):
        raise TypeError("a person's number in plain digits, neither rounded nor grouped by a spreadsheet")
    return name


def read_people(tables: Sequence[Table], column: str, parts: Sequence[str | None]) -> list[np.ndarray]:
    """The name of each row's person, table by table. One that is held out as a whole need not have the column."""
    name = column_name(column)
    return [
        np.array(list(cells(table, name, person_name)), object)
        if name in table.columns or part in (None, "train")
        else unnamed(len(table))
        for table, part in zip(tables, parts, strict=True)
    ]


def check_is_unused(column: str, learnt: Iterable[str]) -> None:
    """`learnt` are the columns of the inputs and the target."""
    if column_name(column) in map(column_name, learnt):
        raise ValueError(
            f"--person-column names {column!r}, which is the target or an input, and no model may learn from who "
            "people are. Name another column."
        )


def people_of_array(values: np.ndarray, origin: str) -> np.ndarray:
    distinct, firsts, index = np.unique(values, return_index=True, return_inverse=True)
    names = []
    for value, first in zip(distinct.tolist(), firsts, strict=True):
        try:
            names.append(person_name(value.decode(errors="backslashreplace") if type(value) is bytes else str(value)))
        except TypeError as error:
            raise ValueError(f"{origin}: example {first} must have {error}, got {value!r:.60}. Mend it.") from None
    return np.array(names, object)[index]


def unnamed(rows: int) -> np.ndarray:
    return np.full(rows, _UNNAMED, object)


def check_people(names: np.ndarray, parts: np.ndarray) -> None:
    """Refuses names that may be one person's, and a person with rows in two of the `parts`."""
    spellings: dict[str, str] = {}
    homes: dict[str, str] = {}
    for name, part in dict.fromkeys(zip(names.tolist(), parts.tolist(), strict=True)):
        if (usual := spellings.setdefault(_likeness(name), name)) != name:
            raise ValueError(
                f"--person-column has both {usual!r:.60} and {name!r:.60}. Spell each person in one way, or give two "
                "people names that differ more."
            )
        if name != _UNNAMED and (home := homes.setdefault(name, part)) != part:
            raise ValueError(
                f"The person {name!r:.60} has both {home} and {part} rows, and may be in only one split. Move all "
                "their rows into one part."
            )


def _likeness(name: str) -> str:
    """What is left without case, accents, a final stop, or the separators and padding of a number."""
    text = re.sub(r"[\u0300-\u036f]|^'", "", unicodedata.normalize("NFKD", name).casefold().replace("\u2019", "'"))
    if digits := _DIGITS.fullmatch(text):
        return re.sub(r"\D", "", digits[1]).lstrip("0") or "0"
    text = re.sub(r"(?<=[^\W\d_])[-_ ]?0*(?=\d+$)", "", text.rstrip("."))
    return re.sub(r"(?<=[^\W\d_])[-_](?=[^\W\d_])", " ", text)


def person_numbers(names: np.ndarray) -> np.ndarray:
    """An int32 for each row, from 0 in the order of the names, and so whatever the order of the rows."""
    numbers = {name: number for number, name in enumerate(sorted(set(names.tolist())))}
    return np.array([numbers[name] for name in names.tolist()], np.int32)

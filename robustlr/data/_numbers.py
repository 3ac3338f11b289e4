"""Reads numbers as spreadsheets write them: with either decimal mark, groups of thousands, and units."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

MARKS = {"point": ".", "comma": ","}

_MISSING = {"", "-", "?", "na", "n/a", "#n/a", "nan", "null", "none"}
_CURRENCY = re.compile(r"\s*[$€£¥]\s*")
_GROUPS = {mark: f"[{other} '\u2019\u00a0\u202f]" for mark, other in (("point", ","), ("comma", "."))}
_FORMS = {
    mark: re.compile(rf"[-+]?(?=[{sign}]?\d)(\d*|[1-9]\d{{0,2}}({_GROUPS[mark]}\d{{3}})+)([{sign}]\d*)?([eE][-+]?\d+)?")
    for mark, sign in MARKS.items()
}


def is_missing(cell: Any) -> bool:
    return cell is None or cell != cell or (isinstance(cell, str) and cell.strip().lower() in _MISSING)


def number(cell: Any, mark: str) -> float | None:
    """None if `cell` is no finite number with that decimal mark."""
    if not isinstance(cell, str):
        return float(cell) if type(cell) in (int, float) and abs(cell) < 1e300 else None
    text = _CURRENCY.sub("", cell.strip().replace("\u2212", "-"))
    text = f"-{text[1:-1]}" if text[:1] + text[-1:] == "()" else text
    percent, text = text.endswith("%"), text.removesuffix("%").rstrip()
    if not _FORMS[mark].fullmatch(text):
        return None
    value = float(re.sub(_GROUPS[mark], "", text).replace(",", ".")) / (100 if percent else 1)
    return value if math.isfinite(value) else None


def readings(cells: Sequence[Any]) -> dict[str, np.ndarray]:
    """A column's values, for each decimal mark with which all its cells are numbers."""
    found = {}
    for mark in MARKS:
        values: dict[Any, float] = {}
        for cell in set(cells):
            if (value := number(cell, mark)) is None:
                break
            values[cell] = value
        else:
            found[mark] = np.fromiter(map(values.__getitem__, cells), float, len(cells))
    return found

"""Reads numbers as spreadsheets write them: with either decimal mark, groups of thousands, and units."""

import math
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from robustlr.data._cells import NUMBER, Block
from robustlr.options import MARKS

_MISSING = [
    *("", "-", "--", "\u2013", "\u2014", ".", "?", "na", "n/a", "n.a.", "<na>", "nan", "null", "none", "\\n"),
    *("#n/a", "#null!", "#div/0!", "#value!", "#num!", "#ref!"),
]
_LONGEST = 100  # Characters. The patterns take quadratic time.
_SIGNS = str.maketrans("\u2212\uff0d\uff0b\uff0e\uff0c\uff05\uffe5", "--+.,%¥")  # The last six are East Asian.
_CURRENCY = re.compile(r"\s*[$€£¥]\s*")
_GROUPS = {mark: f"[{other} '\u2019\u00a0\u202f]" for mark, other in (("point", ","), ("comma", "."))}
_FORMS = {
    mark: re.compile(rf"[-+]?(?=[{sign}]?\d)(\d*|[1-9]\d{{0,2}}({_GROUPS[mark]}\d{{3}})+)([{sign}]\d*)?([eE][-+]?\d+)?")
    for mark, sign in MARKS.items()
}


def number(cell: str, mark: str) -> float | None:
    """None if `cell` is no finite number with that decimal mark."""
    if len(text := cell.strip()) > _LONGEST:
        return None
    text = _CURRENCY.sub("", text.translate(_SIGNS))
    text = f"-{text[1:-1]}" if text[:1] + text[-1:] == "()" else text
    text = f"-{text[:-1]}" if text.endswith("-") else text  # As ledgers write it.
    percent, text = text.endswith("%"), text.removesuffix("%").rstrip()
    if not _FORMS[mark].fullmatch(text):
        return None
    value = float(re.sub(_GROUPS[mark], "", text).replace(",", ".")) / (100 if percent else 1)
    return value if math.isfinite(value) else None


def readings(block: Block) -> tuple[np.ndarray, np.ndarray]:
    """`[marks, columns, rows]` values, NaN where a cell is no number with that mark; and which cells have no value."""
    texts, indices = block.distinct()
    values, missing = _readings(pc.utf8_trim_whitespace(texts))
    values = values[:, indices]
    values[1] = np.where(block.kinds == NUMBER, values[0], values[1])
    return values, missing[indices]


def _readings(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """`number` for each text. Plain ones, which are nearly all, are converted together."""
    values, missing = np.full((len(MARKS), len(texts)), np.nan), np.zeros(len(texts), bool)
    left = np.arange(len(texts))
    for own, sign in enumerate(MARKS.values()):
        plain = _matches(texts, rf"^-?(\d+[{sign}]?\d*|[{sign}]\d+)([eE][-+]?\d+)?$")
        places, found = left[plain], texts.filter(plain)
        values[own, places] = _floats(found, sign, ".")
        # With the other mark, the sign is no part of a number unless it may group thousands.
        either = _matches(found, rf"^-?(\d+|[1-9]\d{{0,2}}[{sign}]\d{{3}})([eE][-+]?\d+)?$")
        values[1 - own, places[either]] = _floats(found.filter(either), sign, "")
        left, texts = left[~plain], texts.filter(~plain)
        if not len(left):
            break
    missing[left] = are_missing(texts)
    dressed = _matches(texts, r"^[^\pL]*\pN[^\pL]*([eE][^\pL]+)?$")
    for place, text in zip(left[dressed], texts.filter(dressed).to_pylist(), strict=True):
        values[:, place] = [number(text, mark) for mark in MARKS]
    return np.where(np.isfinite(values), values, np.nan), missing


def are_missing(texts: pa.Array) -> np.ndarray:
    return pc.is_in(pc.utf8_lower(pc.utf8_trim_whitespace(texts)), pa.array(_MISSING)).to_numpy(zero_copy_only=False)


def _matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False)


def _floats(texts: pa.Array, sign: str, replacement: str) -> np.ndarray:
    texts = texts if sign == replacement else pc.replace_substring(texts, sign, replacement)
    return texts.cast(pa.float64()).to_numpy()

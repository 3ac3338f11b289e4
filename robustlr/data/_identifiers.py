"""Finds the columns that only tell rows apart. A model would learn the file's order from them."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from robustlr.data._numbers import readings
from robustlr.data._tables import Table

_ROW_NUMBERS = re.compile(r"id|idx|index|row|unnamed: \d+")
_IDS = re.compile(r"(.*[\W_])?(id|uuid|guid|uid|identifier)|id[\W_].*")
_JOINED_IDS = re.compile(r".*(?<!ac|pa|al|um|ip|lu|qu|ol|gr|ap|ov|br)(?<![ob])id|.*jobid")  # Not acid, paid or valid.
_SERIALS = re.compile(r".*(number|nummer|numero|número|nr|num|n°|nº|№|#)\.?|(.*[\W_])?(s?no|sn|key|pk|code|ref|mrn)\.?")
_COUNTERS = re.compile(
    r"(.*[\W_])?(index|idx|row|rownames|line|serial|seq|sequence|record|entry|obs|observation|case|sample|item|instance"
    r"|subject|patient|participant|respondent|customer|user|passenger|student|employee|person|order)|level_0"
)
_MOST_GROUPS = 16  # An id with no more values than this, such as a shop's, says something about new rows too.
_FEWEST_ROWS = 4


def is_named_like_id(name: str) -> bool:
    return any(pattern.fullmatch(name[-80:]) for pattern in (_ROW_NUMBERS, _IDS, _JOINED_IDS, _SERIALS, _COUNTERS))


def is_identifier(name: str, tables: Sequence[Table], rows: Sequence[np.ndarray]) -> bool:
    """Judged by the column's name, and by its cells in those rows of each table."""
    if not is_named_like_id(name):
        return False
    if _ROW_NUMBERS.fullmatch(name):
        return True
    values, are_numbers = _values(name, tables, rows)
    if len(values) < _FEWEST_ROWS or (values != np.round(values)).any():
        return False
    values.sort()
    distinct, name = 1 + int(np.count_nonzero(values[1:] != values[:-1])), name[-80:]
    if _IDS.fullmatch(name) or _JOINED_IDS.fullmatch(name):
        return distinct > min(len(values) // 2, _MOST_GROUPS)
    close_together = not are_numbers or values[-1] - values[0] < 10 * len(values)
    return distinct == len(values) and bool(close_together or (_SERIALS.fullmatch(name) and len(values) >= 20))


def counts_rows(x: np.ndarray) -> np.ndarray:
    """Which columns of `[rows, columns]` go up by 1 from each row to the next, judged by the first rows."""
    return (np.diff(x[:200], axis=0) == 1).all(0) & (len(x) >= 20)


def _values(name: str, tables: Sequence[Table], rows: Sequence[np.ndarray]) -> tuple[np.ndarray, bool]:
    """The cells that have a value, with a whole number standing in for each text; and whether all are numbers."""
    found, are_numbers = [np.empty(0)], True
    for table, mask in zip(tables, rows, strict=True):
        for span, block in table.blocks([name] if name in table.columns and mask.any() else []):
            values, missing = readings(block)
            kept = ~missing[0] & mask[span]
            numbers = np.fmin(*values[:, 0, kept])
            if (words := np.isnan(numbers)).any():
                texts = block.text.filter(kept).filter(words).to_numpy(zero_copy_only=False)
                numbers[words], are_numbers = pd.util.hash_array(texts) >> 11, False
            found.append(numbers)
    return np.concatenate(found), are_numbers

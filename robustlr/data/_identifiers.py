"""Finds the columns that only tell rows apart. A model would learn the file's order from them."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from robustlr.data._numbers import readings
from robustlr.data._tables import Table

_ROW_NUMBERS = re.compile(r"id|idx|index|row|unnamed: \d+")
_THINGS = (
    "row|line|serial|seq|sequence|record|entry|obs|observation|case|sample|item|instance|subject|patient|participant"
    "|respondent|cust|customer|client|user|member|passenger|student|emp|employee|person|order|account|invoice|ticket"
    "|transaction|booking|loan|policy|claim|product|job|session|visit|appointment|encounter|device|movie|phone"
)
_NUMBER = "number|nummer|numero|número|nr|num|n°|nº|№|#"
_IDS = re.compile(rf"(.*[\W_])?(id|uid|identifier)|.*(uuid|guid)|id[\W_].*|.*({_THINGS})id")
_SERIALS = re.compile(rf".*({_THINGS})[\W_]*({_NUMBER}|no|key|code|ref)\.?|mrn")
_COUNTERS = re.compile(rf"{_THINGS}|({_NUMBER})\.?|no\.|rownames|level_0")
# Measurements have such names too: triglycerid, reynolds_number, price_index, Sn.
_DOUBTFUL = re.compile(rf".*(id|{_NUMBER})\.?|(.*[\W_])?(s?no|sn|key|pk|code|ref|mrn|index|idx|{_THINGS})\.?")
_MOST_GROUPS = 16  # An id with no more values than this, such as a shop's, says something about new rows too.
_FEWEST_ROWS = 4


def is_named_like_id(name: str) -> bool:
    return any(pattern.fullmatch(name[-80:]) for pattern in (_ROW_NUMBERS, _IDS, _SERIALS, _COUNTERS, _DOUBTFUL))


def is_identifier(name: str, tables: Sequence[Table], rows: Sequence[np.ndarray], total: int) -> bool:
    """Judged by the column's name, and by its cells in those rows of each table, which have `total` in all."""
    if not is_named_like_id(name):
        return False
    if _ROW_NUMBERS.fullmatch(name):
        return True
    values, are_numbers = _values(name, tables, rows)
    if len(values) < _FEWEST_ROWS or (values != np.round(values)).any():
        return False
    distinct, name = len(np.unique(values)), name[-80:]
    if _IDS.fullmatch(name):
        return distinct > min(len(values) // 2, _MOST_GROUPS)
    if distinct < len(values):
        return False
    if not are_numbers or (_SERIALS.fullmatch(name) and len(values) >= 20):
        return True
    if _SERIALS.fullmatch(name) or _COUNTERS.fullmatch(name):
        return bool(np.ptp(values) < 10 * len(values))
    # Running numbers have few gaps. If they ascend, the rows that are not looked at may fill those.
    count = total if (np.diff(values) > 0).all() else len(values)
    return bool(np.ptp(values) < 1.5 * count)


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

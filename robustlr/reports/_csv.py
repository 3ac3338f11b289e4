"""Keeps a user's text from running as a formula in a spreadsheet."""

import re
import unicodedata

_NUMBER = r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?"


def csv_cell(text: str) -> str:
    """Puts a quote before text that begins like a formula, even after blanks. A plain number stays as it is."""
    is_formula = re.match(r"[\t\r\n]|\s*[=+\-@]", unicodedata.normalize("NFKC", text))
    return f"'{text}" if is_formula and not re.fullmatch(_NUMBER, text) else text

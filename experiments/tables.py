"""Writes one table as Markdown, CSV and LaTeX."""

import csv
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from robustlr.reports import csv_cell, monitor_attack

Table = tuple[list[str], list[list[str]]]  # The header and the rows.

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": "$<$",
    ">": "$>$",
    "|": "$|$",
    "[": "{[}",  # At the start of a row, these two would belong to the line break before it.
    "*": "{*}",
    "-": "-{}",  # Only before another, with which it would make a dash.
    "`": r"\textasciigrave{}",
}
_LATEX_MARKS = r"[\\~^<>|&%$#_{}\[*`]|-(?=-)"
_MARKDOWN_MARKS = r"[\\|<*`\[&~$]|(?<![^\W_])_|_(?![^\W_])"  # An underscore inside a word is no mark.


def percentages(shares: Sequence[float]) -> str:
    """The mean in percent, with the standard deviation of several."""
    spread = f" ± {100 * statistics.stdev(shares):.1f}" if len(shares) > 1 else ""
    return f"{100 * statistics.mean(shares):.1f}{spread}"


def median_and_range(values: Sequence[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def diagnostic(label: str) -> str:
    """For a figure from an attack that is weaker than APGD."""
    return f"{label} (diagnostic)"


def monitor_label(monitors: Iterable[dict[str, Any]]) -> str:
    """The attack behind figures from these reports' monitors: the weaker, if they differ."""
    return "APGD" if all(monitor_attack(monitor) == "apgd" for monitor in monitors) else diagnostic("PGD-20")


def write_table(stem: Path, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Writes `stem`.md, .csv and .tex, and returns the Markdown. Cells stay text in each of them."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    table = [header, *rows]

    lines = ["| " + " | ".join(map(_markdown_cell, row)) + " |" for row in table]
    markdown = "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]]) + "\n"
    stem.with_suffix(".md").write_text(markdown, encoding="utf-8")

    with open(stem.with_suffix(".csv"), "w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(list(map(csv_cell, row)) for row in table)

    lines = [" & ".join(map(_latex_cell, row)) + r" \\" for row in table]
    latex = [rf"\begin{{tabular}}{{{'l' * len(header)}}}", lines[0] + r" \hline", *lines[1:], r"\end{tabular}"]
    stem.with_suffix(".tex").write_text("\n".join(latex) + "\n", encoding="utf-8")
    return markdown


def _markdown_cell(text: str) -> str:
    return re.sub(_MARKDOWN_MARKS, r"\\\g<0>", " ".join(text.splitlines()))


def _latex_cell(text: str) -> str:
    return re.sub(_LATEX_MARKS, lambda mark: _LATEX.get(mark[0], "\\" + mark[0]), " ".join(text.splitlines()))

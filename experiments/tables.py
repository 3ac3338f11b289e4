"""Writes one table as Markdown, CSV and LaTeX."""

import csv
import re
import statistics
from collections.abc import Sequence
from pathlib import Path

from robustlr.training._wording import csv_cell

Table = tuple[list[str], list[list[str]]]  # The header and the rows.

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": "$<$",
    ">": "$>$",
    "|": "$|$",
}


def percentages(shares: Sequence[float]) -> str:
    """The mean in percent, with the standard deviation of several."""
    spread = f" ± {100 * statistics.stdev(shares):.1f}" if len(shares) > 1 else ""
    return f"{100 * statistics.mean(shares):.1f}{spread}"


def median_and_range(values: Sequence[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def write_table(stem: Path, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Writes `stem`.md, .csv and .tex, and returns the Markdown. Cells stay text in each of them."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    table = [header, *rows]

    lines = ["| " + " | ".join(re.sub(r"([\\|<*`\[])", r"\\\1", cell) for cell in row) + " |" for row in table]
    markdown = "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]]) + "\n"
    stem.with_suffix(".md").write_text(markdown, encoding="utf-8")

    with open(stem.with_suffix(".csv"), "w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(list(map(csv_cell, row)) for row in table)

    lines = [
        " & ".join(re.sub(r"[\\~^<>|&%$#_{}]", lambda m: _LATEX.get(m[0], "\\" + m[0]), c) for c in row) + r" \\"
        for row in table
    ]
    latex = [rf"\begin{{tabular}}{{{'l' * len(header)}}}", lines[0] + r" \hline", *lines[1:], r"\end{tabular}"]
    stem.with_suffix(".tex").write_text("\n".join(latex) + "\n", encoding="utf-8")
    return markdown

"""The cells that tables share, and a table as Markdown, CSV and LaTeX."""

import csv
import functools
import operator
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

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


def column(records: Iterable[Any], *keys: Any) -> list[Any]:
    """What each record has under these nested keys."""
    return [functools.reduce(operator.getitem, keys, record) for record in records]


def mean_and_spread(values: Sequence[float], digits: int = 3, unit: float = 1) -> str:
    """The mean, with the standard deviation of several. The cell of no values is empty."""
    spread = f" ± {unit * statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{unit * statistics.mean(values):.{digits}f}{spread}" if values else ""


def percentages(shares: Sequence[float]) -> str:
    return mean_and_spread(shares, 1, 100)


def accuracy_with_warnings(results: Sequence[dict[str, Any]]) -> str:
    """The percentages of attacks' results, and in brackets what any of them warns of."""
    warned = listed(name for result in results for name in result["warnings"])
    return percentages(column(results, "accuracy")) + (f" ({warned})" if warned else "")


def listed(values: Iterable[Any]) -> str:
    """Each value once, in order."""
    return ", ".join(map(str, sorted(set(values))))


def mean_count(counts: Iterable[float]) -> str:
    return f"{statistics.mean(counts):,.0f}"


def mean_minutes(seconds: Iterable[float]) -> str:
    return f"{statistics.mean(seconds) / 60:.1f}"


def median_and_range(values: Sequence[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def milliseconds(values: Sequence[float]) -> str:
    return median_and_range(values, 0 if statistics.median(values) >= 100 else 1)


def diagnostic(label: str) -> str:
    """For a figure from an attack that is weaker than APGD."""
    return f"{label} (diagnostic)"


def monitor_label(monitors: Iterable[dict[str, Any]]) -> str:
    """The attack behind figures from these reports' monitors: the weaker, if they differ."""
    return "APGD" if all(monitor.get("attack") == "apgd" for monitor in monitors) else diagnostic("PGD-20")


def write_table(stem: Path, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Writes `stem`.md, .csv and .tex, and returns the Markdown. Cells stay text in each of them.

    A short row ends in empty cells.
    """
    from robustlr.reports import csv_cell

    stem.parent.mkdir(parents=True, exist_ok=True)
    table = [header, *([*row, *[""] * (len(header) - len(row))] for row in rows)]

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

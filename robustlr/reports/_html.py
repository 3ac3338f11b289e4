"""Pieces of a page that stands alone: no scripts, and no links to anything outside it."""

import base64
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from robustlr.reports import _plots

GENERATOR = '<meta name="generator" content="robustlr">'
_CSS = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2330; background: #fff; max-width: 1040px;
       margin: 2em auto; padding: 0 1em; }
h1 { font-size: 1.5em; overflow-wrap: anywhere; } h2 { font-size: 1.15em; margin-top: 2em; }
h3 { font-size: 1em; margin-top: 2em; }
img { max-width: 100%; }
.row { display: flex; flex-wrap: wrap; gap: 16px; align-items: flex-start; }
.row img { width: 500px; }
.card { flex: 1 1 180px; background: #f1f4f9; border-radius: 8px; padding: 12px 16px; }
.card b { display: block; font-size: 1.7em; }
.warning { background: #fdf3e1; border-left: 4px solid #d98a00; padding: 6px 12px; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: 3px 18px 3px 0; border-bottom: 1px solid #dde2ea; }
"""


def page(title: str, sections: Iterable[str]) -> str:
    return (
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8">{GENERATOR}'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{_CSS}</style></head>\n<body><h1>{escape(title)}</h1>\n"
        + "\n".join(sections)
        + "\n</body></html>\n"
    )


def row(items: Iterable[str]) -> str:
    return f'<div class="row">{"".join(items)}</div>'


def cards(figures: Iterable[tuple[str, str]]) -> str:
    return row(f'<div class="card"><b>{escape(figure)}</b>{escape(text)}</div>' for figure, text in figures)


def warning(text: str) -> str:
    return f'<p class="warning">{escape(text)}</p>'


def plot(description: str, draw: Any, *args: Any) -> str:
    return image(description, _plots.svg(draw, *args), "svg+xml")


def image(description: str, content: bytes, kind: str) -> str:
    return f'<img alt="{escape(description)}" src="data:image/{kind};base64,{base64.b64encode(content).decode()}">'


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def line(tag: str, cells: Sequence[Any]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>\n"

    return f'<div class="scroll"><table>{line("th", header)}{"".join(line("td", row) for row in rows)}</table></div>'

"""Finds the texts, labels and choices in tables."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from robustlr.data._assemble import meanings
from robustlr.data._pool import Pool, table_files
from robustlr.data._source import PublicRows
from robustlr.data._tables import Table, cell_text, check_has, column, column_name, label_name, read_table

TASKS = "classification", "multiple-choice", "language-model"

_USUAL_TEXTS = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("prompt", "completion"),
    ("text",),
    ("sentence",),
    ("ctx",),
)
_USUAL_CHOICES = "endings", "choices"
_LABEL_REMEDY = " Name the labels' with --label, or use --task language-model."
_USUAL_NUMBERS = {"id", "idx", "index", "row"}


@dataclasses.dataclass(frozen=True)
class Columns:
    """Which columns mean what. None is left to the first training table's names."""

    task: str | None = None
    text: tuple[str, ...] | None = None
    label: str | None = None
    client: str | None = None
    stratum: str | None = None
    encoding: str | None = None


def text_pool(sources: Sequence[str], wanted: Columns, public: PublicRows | None = None) -> Pool:
    tables, parts, sites = [], [], []
    for site, source in enumerate(sources):
        if not (files := table_files(source)):
            raise ValueError(f"--data {source!r} is not a .csv, .tsv or .jsonl file, or a folder of them.")
        for file, named in files:
            if len(named) > 1 or (not named and any(others for _, others in files)):
                raise ValueError(f"Cannot tell which split {str(file)!r} is. Put train, dev or test in its name.")
            tables.append(read_table(file, [column_name(wanted.label or "label")]))
            parts.append(min(named, default=None))
            sites.append(site)
    sizes, meant = [len(table.rows) for table in tables], meanings(parts)
    task, roles = _roles(tables[meant.index("train") if "train" in meant else 0], wanted)
    columns = {"part": np.repeat(meant, sizes), "site": np.repeat(sites, sizes)}
    for role, name in roles.items():
        columns[role] = np.empty(sum(sizes), object)
        for table, part, start in zip(tables, meant, np.cumsum([0, *sizes]), strict=False):
            if part == "train" or role not in ("client", "stratum"):
                for row, value in enumerate(column(table, name, _READERS[role]), start):
                    columns[role][row] = value
    if task == "multiple-choice":
        columns["label"] = _answers(tables, columns["label"], columns["choices"])
    held = tuple(table.path.name for table, part in zip(tables, meant, strict=True) if part != "train")
    return Pool(task, columns, names=roles, held_files=held)


def _roles(table: Table, wanted: Columns) -> tuple[str, dict[str, str]]:
    """The task, and the column of each role."""
    choices = next((name for name in _USUAL_CHOICES if name in table.columns), None)
    task = wanted.task or ("multiple-choice" if choices else "classification")
    named = {"client": wanted.client, "stratum": wanted.stratum}
    named |= {} if task == "language-model" else {"label": wanted.label or "label"}
    named |= {"choices": choices or "choices"} if task == "multiple-choice" else {}
    roles = {role: column_name(name) for role, name in named.items() if name is not None}
    for name in roles.values():
        check_has(table, name, _LABEL_REMEDY if name == "label" else "")
    others = tuple(name for name in table.columns if name not in {*roles.values(), *_USUAL_NUMBERS, "label"})
    usual = next((names for names in _USUAL_TEXTS if set(names) <= set(others)), others if len(others) == 1 else ())
    texts = tuple(map(column_name, wanted.text or usual))
    if not 1 <= len(texts) <= (1 if task == "multiple-choice" else 2):
        raise ValueError(
            f"Name the text's column with --text, or two for pairs. {str(table.path)!r} has {', '.join(table.columns)}."
        )
    return task, roles | dict(zip(("text", "pair"), texts, strict=False))


def _choices(value: Any) -> list[str]:
    if not isinstance(value, list) or len(value) < 2 or not all(isinstance(choice, str) for choice in value):
        raise TypeError("a list of two texts or more, in a .jsonl file")
    return list(map(cell_text, value))


def _answers(tables: list[Table], labels: np.ndarray, choices: np.ndarray) -> np.ndarray:
    places = ((table.path, line) for table in tables for line in table.lines)
    for (path, line), label, offered in zip(places, labels, choices, strict=True):
        if not (label.isdecimal() and int(label) < len(offered)):
            raise ValueError(
                f"{str(path)!r}, line {line}: the label must be a choice from 0 to {len(offered) - 1}; got {label!r}."
            )
    return labels.astype(int)


_READERS = {
    "text": cell_text,
    "pair": cell_text,
    "choices": _choices,
    "label": label_name,
    "client": label_name,
    "stratum": label_name,
}

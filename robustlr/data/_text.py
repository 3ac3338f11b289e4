"""Finds the texts, labels and choices in tables."""

import dataclasses
import itertools
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from robustlr.data._assemble import meanings, public_masks
from robustlr.data._cells import column_name
from robustlr.data._identifiers import is_named_like_id
from robustlr.data._people import check_is_unused, check_people, read_people
from robustlr.data._pool import Pool, table_files
from robustlr.data._source import PublicRows
from robustlr.data._table_files import check_parts_are_told, columns_of, lacks_labels, read_tables, training_table
from robustlr.data._tables import Table, cell_text, cells, check_has, first_columns, label_name, read_table, table_kind
from robustlr.data._targets import read_labels
from robustlr.runtime import as_path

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
_SAMPLED_TEXTS = 200
_WORDS = re.compile(r"[^\W\d]\W*\s\W*[^\W\d]|[^\W\x00-\u0dff]{4}")  # Two, or a run in a script that has no spaces.


@dataclasses.dataclass(frozen=True)
class Columns:
    """Which columns mean what. None is left to the first training table's names."""

    task: str | None = None
    text: tuple[str, ...] | None = None
    label: str | None = None
    client: str | None = None
    stratum: str | None = None
    encoding: str | None = None
    person: str | None = None


def text_pool(
    sources: Sequence[str], wanted: Columns, public: PublicRows | None = None, stored_classes: Collection[str] = ()
) -> Pool:
    """`public` is as in `Reading`, and `stored_classes` are those of a run that has begun."""
    found = [(site, *each) for site, source in enumerate(sources) for each in _tables(source, wanted, bool(public))]
    sites, tables, parts, names = map(list, zip(*found, strict=True))
    sizes, meant = list(map(len, tables)), meanings(parts)
    people = None if wanted.person is None else np.concatenate(read_people(tables, wanted.person, parts))
    masks = public_masks(public, parts, sizes, people) if public else None
    first = tables[meant.index("train") if "train" in meant else 0]
    task, roles = _roles(first, columns_of(first, tables, masks), wanted)
    columns = {"part": np.repeat(meant, sizes), "site": np.repeat(sites, sizes)}
    for role, name in roles.items():
        if role == "label" and task == "classification":
            indices, classes = read_labels(tables, name, masks, as_typed=lambda labels: labels == set(stored_classes))
            columns[role] = np.array(classes, object)[np.concatenate(indices)]
            continue
        columns[role] = np.empty(sum(sizes), object)
        for table, part, start in zip(tables, meant, np.cumsum([0, *sizes]), strict=False):
            if part == "train" or role not in ("client", "stratum"):
                for row, value in enumerate(cells(table, name, _READERS[role]), start):
                    columns[role][row] = value
    if task == "multiple-choice":
        columns["label"] = _answers(tables, columns["label"], columns["choices"])
    if people is not None:
        check_people(people, columns["part"])
        columns["person"] = people
    held = tuple(name for name, part in zip(names, meant, strict=True) if part != "train")
    return Pool(task, columns, names=roles, held_files=held)


def holds_only_text(source: str, wanted: Columns) -> bool:
    """Whether a source's tables have labels, texts of several words, and nothing else but the rows' numbers."""
    label = column_name(wanted.label or "label")
    if not (files := table_files(source)):
        return False
    columns = first_columns(path := training_table(files), {label}, wanted.encoding)
    others = {name for name in columns - {label, *_USUAL_NUMBERS, *_person(wanted)} if not is_named_like_id(name)}
    if label not in columns or not (len(others) == 1 or others in map(set, _USUAL_TEXTS)):
        return False
    table = read_table(path, {label}, encoding=wanted.encoding)
    texts = [text for name in others for text in itertools.islice(cells(table, name, str), _SAMPLED_TEXTS)]
    return 2 * sum(bool(_WORDS.search(text)) for text in texts) > len(texts)


def texts_in(path: Path, names: Sequence[str], encoding: str | None) -> tuple[list[int], list[list[str]]]:
    """Each row's line, and the texts of each column. With no `names`, they are chosen as for a language model."""
    wanted = Columns("language-model", tuple(names) or None, encoding=encoding)
    table = read_table(path, _header_words([path], wanted, False), encoding=encoding)
    _, roles = _roles(table, table.columns, wanted)
    for name in roles.values():
        check_has(table, name, " Name the text's column with --text.")
    return table.lines.tolist(), [list(cells(table, name, cell_text)) for name in roles.values()]


def _tables(source: str, wanted: Columns, private: bool) -> list[tuple[Table, str | None, str]]:
    """Each table of a source, with the part that its name tells, and that name."""
    if not (files := table_files(source)):
        raise ValueError(
            f"--data {source!r} is not a table, such as a .csv, .xlsx or .jsonl file, or a folder of them."
        )
    check_parts_are_told(files)
    label, has_labels = column_name(wanted.label or "label"), wanted.task != "language-model"
    paths = [file for file, _ in files]
    tables = read_tables(
        paths, {label} if has_labels else _header_words(paths, wanted, private), wanted.encoding, private
    )
    labelled, folder = has_labels and any(named == {"train"} for _, named in files), as_path(source)
    return [
        (table, min(named, default=None), file.relative_to(folder).as_posix() if named else file.name)
        for table, (file, named) in zip(tables, files, strict=True)
        if not lacks_labels(table, named, label, labelled)
    ]


def _header_words(paths: list[Path], wanted: Columns, private: bool) -> set[str]:
    """For a table with no labels. A CSV file may call its one column anything, and a row could pass for its header."""
    if wanted.text or {table_kind(path) for path in paths}.isdisjoint({"csv", "tsv"}):
        return set(map(column_name, wanted.text or [names[0] for names in _USUAL_TEXTS]))
    return set() if private else {"label"}


def _roles(table: Table, columns: list[str], wanted: Columns) -> tuple[str, dict[str, str]]:
    """The task, and the column of each role."""
    choices = next((name for name in _USUAL_CHOICES if name in columns), None)
    task = wanted.task or ("multiple-choice" if choices else "classification")
    named = {"client": wanted.client, "stratum": wanted.stratum}
    named |= {} if task == "language-model" else {"label": wanted.label or "label"}
    named |= {"choices": choices or "choices"} if task == "multiple-choice" else {}
    roles = {role: column_name(name) for role, name in named.items() if name is not None}
    for name in roles.values():
        check_has(table, name, _LABEL_REMEDY if name == "label" else "")
    others = [name for name in columns if name not in {*roles.values(), *_USUAL_NUMBERS, *_person(wanted), "label"}]
    lone = [name for name in others if len(others) == 1 or not is_named_like_id(name)]
    usual = next((names for names in _USUAL_TEXTS if set(names) <= set(others)), lone if len(lone) == 1 else ())
    texts = tuple(map(column_name, wanted.text or usual))
    if not 1 <= len(texts) <= (1 if task == "multiple-choice" else 2):
        raise ValueError(
            f"Name the text's column with --text, or two for pairs. {str(table.path)!r} has {', '.join(columns):.200}."
        )
    for person in _person(wanted):
        check_is_unused(person, [*texts, *(roles[role] for role in ("label", "choices") if role in roles)])
    return task, roles | dict(zip(("text", "pair"), texts, strict=False))


def _person(wanted: Columns) -> list[str]:
    return [] if wanted.person is None else [column_name(wanted.person)]


def _choices(value: Any) -> list[str]:
    if not isinstance(value, list) or len(value) < 2 or not all(isinstance(choice, str) for choice in value):
        raise TypeError("a list of two texts or more, in a JSON or Parquet file")
    return list(map(cell_text, value))


def _answers(tables: list[Table], labels: np.ndarray, choices: np.ndarray) -> np.ndarray:
    places = ((table.path, line) for table in tables for line in table.lines)
    for (path, line), label, offered in zip(places, labels, choices, strict=True):
        if not (label.isdecimal() and len(label) < 10 and int(label) < len(offered)):
            raise ValueError(
                f"{str(path)!r}, line {line}: the label must be a choice from 0 to {len(offered) - 1}; "
                f"got {label!r:.40}."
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

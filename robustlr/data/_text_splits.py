"""Reads the texts of one source, with or without labels, and divides them into the three splits."""

import dataclasses

import numpy as np

from robustlr.data._assemble import check_classes, check_enough_people
from robustlr.data._cells import column_name
from robustlr.data._dataset import TEST_SHARE, UNLABELLED, Dataset, Split, hold_out
from robustlr.data._load import exists
from robustlr.data._plain_text import plain_files, running_text, text_lines
from robustlr.data._pool import Pool, table_files
from robustlr.data._source import lacks_people
from robustlr.data._table_files import training_table
from robustlr.data._tables import first_columns
from robustlr.data._targets import are_whole
from robustlr.data._text import Columns, text_pool

_SPLITS = "train", "validation", "test"


def has_label_column(source: str, wanted: Columns) -> bool:
    """Whether a source's training rows are a table with the column of labels."""
    label, files = column_name(wanted.label or "label"), table_files(source)
    if not files or plain_files(source, _header(wanted), wanted.encoding):
        return False
    return label in first_columns(training_table(files), {label}, wanted.encoding)


def read_texts(source: str, wanted: Columns, *, labelled: bool) -> Pool:
    """The rows of tables, or the lines of .txt files. Unless `labelled`, a column of labels is not read."""
    _check_holds_text(source)
    if not (files := plain_files(source, _header(wanted), wanted.encoding)):
        return text_pool([source], dataclasses.replace(wanted, task="classification" if labelled else "language-model"))
    if wanted.person is not None:
        raise lacks_people("plain text")
    if labelled:
        raise ValueError(
            f"--data {source!r} is plain text, and a classifier needs labels. Give a table with the columns text and "
            "label, or a decoder such as distilbert/distilgpt2 as --model to train a language model."
        )
    if wanted.text:
        raise ValueError(f"--text names a table's column, but --data {source!r} is plain text. Leave it out.")
    rows = [(part, line) for file, part in files for line in text_lines(file, wanted.encoding).values()]
    parts, texts = np.array(rows, object).T
    return Pool("language-model", {"part": parts, "text": texts})


def read_running_text(source: str, wanted: Columns) -> dict[str, str]:
    """The text of each split that the source names. Empty if it holds tables."""
    _check_holds_text(source)
    files = [] if wanted.text or wanted.person is not None else plain_files(source, _header(wanted), wanted.encoding)
    return {
        split: "\n".join(running_text(file, wanted.encoding) for file, part in files if part == split)
        for split in dict.fromkeys(part for _, part in files)
    }


def label_numbers(pool: Pool) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each row's class index and the classes, whole numbers by size. With no labels, `UNLABELLED` and no classes."""
    if "label" not in pool.columns:
        return np.full(len(pool), UNLABELLED, np.int32), ()
    labels = pool.columns["label"].tolist()
    classes = sorted(set(labels))
    classes = sorted(classes, key=int) if are_whole(classes) else classes
    numbers = {name: number for number, name in enumerate(classes)}
    return np.array([numbers[label] for label in labels], np.int32), tuple(classes)


def divided_rows(source: str, rows: Split, parts: np.ndarray, validation: float, seed: int) -> list[Split]:
    """The three splits. One that `parts` lacks is drawn from the training rows, class by class."""
    strata = rows.y if rows.y.ndim == 1 else np.zeros(len(rows), np.int32)
    numbered = Split(np.arange(len(rows)), strata, rows.people)
    train, held, test = (numbered.take(parts == name) for name in _SPLITS)
    _check_has_training_part(source, len(train))
    rng = np.random.default_rng(seed)
    if not len(test):
        train, test = hold_out(train, TEST_SHARE, rng)
    if not len(test):
        check_enough_people(source, train)
        raise ValueError(f"{source!r} has too few texts to split: it needs 3, and with labels 3 of one class.")
    if not len(held):
        train, held = hold_out(train, validation, rng)
    return [rows.take(split.x) for split in (train, held, test)]


def divided_windows(source: str, windows: dict[str, np.ndarray], validation: float) -> list[np.ndarray]:
    """The three splits of running text. One that is lacking is the end of the training text, as neighbours overlap."""
    _check_has_training_part(source, "train" in windows)
    splits = dict(windows)
    for name, share in (("test", TEST_SHARE), ("validation", validation)):
        if name not in splits:
            train = splits["train"]
            held = max(round(share * len(train)), name == "test")
            splits["train"], splits[name] = np.split(train, [max(len(train) - held, 1)])
    if short := [name for name in ("train", "test") if not len(splits[name])]:
        raise ValueError(
            f"{source!r} is too short: its {short[0]} split would not fill one window of "
            f"{windows['train'].shape[1]} tokens. Give more text, or a lower --max-tokens."
        )
    return [splits[name] for name in _SPLITS]


def check_learnable(source: str, dataset: Dataset) -> None:
    """Refuses labels from which no new classifier can be learnt."""
    check_classes(source, dataset.train, np.concatenate([dataset.validation.y, dataset.test.y]), dataset.classes)


def _header(wanted: Columns) -> set[str]:
    return set(map(column_name, [wanted.label or "label", *(wanted.text or ()), *filter(None, [wanted.person])]))


def _check_holds_text(source: str) -> None:
    if not (exists(source) and table_files(source)):
        problem = "is none of those" if exists(source) else "does not exist"
        raise ValueError(
            "For a text model, --data must be a table such as a .csv, .xlsx or .jsonl file, a .txt file, or a folder "
            f"of them; {source!r} {problem}."
        )


def _check_has_training_part(source: str, has: int) -> None:
    if not has:
        raise ValueError(f"--data {source!r} has no text to train on. Put train in the name of its file.")

"""Holds out training rows to tune on, so that no setting is chosen on the dev set."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from robustlr.data import Columns, text_pool
from robustlr.runtime import on_first

Words = tuple[str, ...]

_HELD = 800
_SHORTEST_SENTENCE = 8


def by_sentence(texts: list[str], count: int) -> tuple[list[int], list[int]]:
    """The rows to train on, and `count` whole sentences to hold out.

    SST-2's rows are overlapping phrases. A sentence is a long row that no other contains. Its phrases go with it,
    except single words that other sentences have too.
    """
    rows = [tuple(text.split()) for text in texts]
    known = set(rows)
    inner = {phrase for row in known for phrase in _phrases(row) if phrase != row and phrase in known}
    firsts = {row: index for index, row in reversed(list(enumerate(rows))) if row not in inner}
    sentences = sorted(index for row, index in firsts.items() if len(row) >= _SHORTEST_SENTENCE)
    if not sentences or not count:
        raise ValueError(f"Tuning needs at least 10 training rows, and one of {_SHORTEST_SENTENCE} words or more.")
    held = sorted(np.random.default_rng(0).permutation(sentences)[:count].tolist())
    gone = {phrase for index in held for phrase in _phrases(rows[index])}
    gone -= {(word,) for row in firsts if row not in gone and len(row) > 1 for word in row}
    return [index for index, row in enumerate(rows) if row not in gone], held


def write(source: str, folder: Path) -> str:
    """A folder with the split of the training rows of `source`, which must be single labelled texts."""
    on_first(lambda: _write(source, folder))
    return str(folder)


def _write(source: str, folder: Path) -> None:
    if not folder.exists():
        columns = text_pool([source], Columns()).columns
        texts, labels = (columns[name][columns["part"] == "train"].tolist() for name in ("text", "label"))
        folder.parent.mkdir(parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(dir=folder.parent))
        for name, rows in zip(("train", "dev"), by_sentence(texts, min(_HELD, len(texts) // 10)), strict=True):
            lines = (json.dumps({"text": texts[row], "label": labels[row]}) + "\n" for row in rows)
            (partial / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")
        if not folder.exists():
            partial.rename(folder)


def _phrases(row: Words) -> Iterator[Words]:
    return (row[start:end] for start in range(len(row)) for end in range(start + 1, len(row) + 1))

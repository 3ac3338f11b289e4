"""Under a budget, which rows are public. Only the user can say so, by a part's exact name or by a flag."""

import dataclasses
import fnmatch
import hashlib
import re
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from robustlr.data._assemble import meanings
from robustlr.data._dataset import TEST_SHARE, Split, hold_out
from robustlr.data._source import Names

_EXACT_NAME = re.compile(r"(dev|val|valid|validation|test)(\.\w+(\.gz)?)?", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class PublicSplit:
    """Divides a source's rows without looking at their contents. A reader calls it for a mask of the public ones.

    Attributes:
        may_split: Whether rows that a random split holds out are public.
        validation: The share of training rows to hold out then.
        by_name: Whether each person's or file's own name decides. A place in the list depends on the others.
    """

    source: str
    seed: int
    may_split: bool
    validation: float = 0
    by_name: bool = True

    def __call__(self, told: Sequence[str | None], names: Names) -> np.ndarray:
        return self.parts(told, names) != "train"

    def parts(self, told: Sequence[str | None], names: Names) -> np.ndarray:
        """`train`, `validation` or `test` for each row, from the part that the source tells."""
        parts = np.array(meanings(list(told)), "U10")
        if "test" not in parts:
            parts[parts == "validation"] = "test"
        if "test" not in parts and not self.may_split:
            raise ValueError(
                f"--epsilon protects every training row, and {self.source!r} has no public ones to measure on. Add a "
                "dev or test part that may be public, or pass --public-split to declare a random fifth of the rows "
                "public."
            )
        rng = np.random.default_rng(self.seed)
        for part, share in (("test", TEST_SHARE), ("validation", self.validation * self.may_split)):
            if part in parts:
                continue
            rows = np.flatnonzero(parts == "train")
            if names is not None and self.by_name:
                held = rows[np.array([_lot(f"{self.seed} {part} {names[row]}") for row in rows.tolist()]) < share]
            else:
                held = hold_out(Split(rows, np.zeros(len(rows), int)), share, rng, stratified=False)[1].x
            parts[held] = part
        if "test" not in parts:
            raise ValueError(
                f"{self.source!r} has too few rows or people to hold a fifth out. Add a public dev or test part."
            )
        return parts


def _lot(text: str) -> float:
    """Uniform in [0, 1)."""
    return int.from_bytes(hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:6]) / 2**48


def check_declared(held_out: Iterable[str], declared: Sequence[str] | None, flag: str = "--public-parts") -> None:
    """Refuses a held-out file or folder that only a word of its name, such as `blood_test.csv`, calls held out."""
    for name in held_out:
        steps = PurePosixPath(name).parts
        patterns = [pattern.rstrip("/") for pattern in declared or ()]
        named = any(step == p or fnmatch.fnmatchcase(step, p) for step in (name, *steps) for p in patterns)
        if not named and not any(map(_EXACT_NAME.fullmatch, steps)):
            raise ValueError(
                f"--epsilon does not protect held-out rows, and the name of {name!r} only suggests that it holds "
                f"such. If it may be public, name it test or dev, or pass {flag} {name!r}. If it is private, "
                "put train in its name in place of that word."
            )


def check_classes_are_public(private: Iterable[Any], public: Iterable[Any]) -> None:
    if hidden := set(private) - set(public):
        raise ValueError(
            f"The label {str(min(hidden))!r} is in training rows only, so the list of classes would give them away. "
            "Add a public dev or test row with it, an invented one if need be, or remove those rows."
        )

"""Reads a federated run's rows, and decides which are public and who holds the others."""

import dataclasses
import hashlib
import json
import os
from typing import Any

import jax
import numpy as np

from robustlr import federated
from robustlr.data._dataset import Split, hold_out
from robustlr.data._pool import Pool, array_pool, table_files
from robustlr.data._text import Columns, text_pool
from robustlr.training._federation._config import TEXT_ONLY
from robustlr.training._guarantee import check_classes_are_public, needs_public_rows
from robustlr.training._options import refuse

_CLIENTS = 6
_TEST_SHARE = 0.2


@dataclasses.dataclass(frozen=True)
class Rows:
    """Only `train` is private. `validation` is `test`, unless the data has both parts."""

    train: Pool
    validation: Pool
    test: Pool
    classes: tuple[str, ...]

    @property
    def is_text(self) -> bool:
        return "text" in self.train.columns

    def digest(self, sizes: list[int], *, private: bool) -> str:
        """Under a budget it leaves out the training rows, as their digest would confirm a guess at any one of them."""
        digest = hashlib.sha256(json.dumps([sizes, self.classes]).encode())
        for pool in (self.validation, self.test, *([] if private else [self.train])):
            for column in (column for name, column in pool.columns.items() if name not in ("client", "stratum")):
                digest.update(column.tobytes() if column.ndim > 1 else json.dumps(column.tolist()).encode())
        return digest.hexdigest()


def read_rows(config: Any) -> Rows:
    pool = _pool(config)
    parts = {name: pool.take(pool.columns["part"] == name) for name in ("train", "validation", "test")}
    train, test, named = parts["train"], parts["test"], " ".join(config.data)
    if not len(train):
        raise ValueError(f"--data {named!r} has no training rows. Name their file train, such as train.csv.")
    if not len(test) and len(parts["validation"]):
        test = parts["validation"]
    elif not len(test):
        if config.epsilon and not config.public_split and config.data != ("digits",):
            raise needs_public_rows(named)
        everything = Split(np.arange(len(train)), _strata(train, "label"))
        rest, held = hold_out(everything, _TEST_SHARE, np.random.default_rng(config.seed))
        if not len(held):
            raise ValueError(f"--data {named!r} has too few rows to split: no class has 3. Are the labels classes?")
        train, test = train.take(rest.x), train.take(held.x)
    validation = parts["validation"] if len(parts["validation"]) else test
    if pool.task != "classification":
        return Rows(train, validation, test, ())
    classes = sorted(set(pool.columns["label"].tolist()), key=_natural)
    if config.epsilon:
        check_classes_are_public(classes, [*validation.columns["label"], *test.columns["label"]])
    if len(classes) < 2:
        raise ValueError(f"--data {named!r} must have at least 2 classes, got only {classes[0]!r}.")
    return Rows(train, validation, test, tuple(classes))


def own_clients(config: Any, train: Pool) -> np.ndarray | None:
    """Each row's client, if the data itself says."""
    if config.client_column is None and len(config.data) == 1:
        return None
    owners = _strata(train, "client" if config.client_column else "site")
    if not config.client_column and (empty := set(range(len(config.data))) - set(train.columns["site"].tolist())):
        raise ValueError(f"--data {config.data[min(empty)]!r} has no training rows, and a client needs one.")
    if config.clients not in (None, owners.max() + 1):
        raise ValueError(f"The data names {owners.max() + 1} clients, but --clients is {config.clients}. Leave it out.")
    return owners


def count_clients(config: Any, owners: np.ndarray | None) -> int:
    return config.clients or (_CLIENTS if owners is None else int(owners.max()) + 1)


def divide(key: jax.Array, config: Any, train: Pool, owners: np.ndarray | None) -> list[np.ndarray]:
    """Each client's rows."""
    if owners is not None:
        return np.split(np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners))[:-1])
    if config.clients > len(train):
        raise ValueError(f"--clients must be at most the {len(train):,} training rows, got {config.clients:,}.")
    strata = _strata(train, "stratum" if config.partition_by else "label")
    if config.shares is None:
        return federated.partition(key, strata, clients=config.clients, concentration=config.concentration)
    if len(config.shares) != (count := (strata.max() + 1) * config.clients):
        raise ValueError(f"--shares needs {count} numbers, one for each class and client; got {len(config.shares)}.")
    return federated.partition(
        key, strata, clients=config.clients, shares=np.reshape(config.shares, (-1, config.clients))
    )


def _pool(config: Any) -> Pool:
    for source in config.data:
        if source != "digits" and not os.path.exists(os.path.expanduser(source)):
            raise ValueError(f"--data must be 'digits', a file or a folder; {source!r} does not exist.")
    first = config.data[0]
    if first != "digits" and table_files(first):
        wanted = Columns(config.task, config.text, config.label, config.client_column, config.partition_by)
        return text_pool(config.data, wanted)
    if os.path.isfile(first) and not first.lower().endswith(".npz"):
        raise ValueError(f"--data must end in .csv, .tsv, .jsonl (perhaps with .gz) or .npz; got {first!r}.")
    refuse(config, TEXT_ONLY, f"is for text, and {first!r} holds no .csv, .tsv or .jsonl file.")
    return array_pool(config.data)


def _strata(pool: Pool, column: str) -> np.ndarray:
    """The column's values as numbers from 0; all 0 if there is no such column."""
    values = pool.columns.get(column, np.zeros(len(pool), int)).tolist()
    numbers = {value: number for number, value in enumerate(sorted(set(values), key=_natural))}
    return np.array([numbers[value] for value in values])


def _natural(value: Any) -> tuple[float, str]:
    """Whole numbers first, by size."""
    return int(value) if str(value).removeprefix("-").isdecimal() else np.inf, str(value)

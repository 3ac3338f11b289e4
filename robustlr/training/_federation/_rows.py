"""Reads a federated run's rows, and decides which are public and who holds the others."""

import dataclasses
import hashlib
import json
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from robustlr import federated
from robustlr.data._dataset import Split, hold_out
from robustlr.data._load import exists
from robustlr.data._paths import as_path
from robustlr.data._pool import Pool, array_pool, table_files
from robustlr.data._source import parts_named
from robustlr.data._text import Columns, text_pool
from robustlr.training._federation._config import TEXT_ONLY
from robustlr.training._guarantee import check_classes_are_public, needs_public_rows
from robustlr.training._options import refuse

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

    def digest(self, clients: Any, *, private: bool) -> str:
        """Under a budget it leaves out the training rows, as their digest would confirm a guess at any one of them."""
        digest = hashlib.sha256(json.dumps([clients, self.classes]).encode())
        for pool in (self.validation, self.test, *([] if private else [self.train])):
            digest.update(b"".join(_row_digests(pool)))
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
        protected = config.epsilon is not None and config.data != ("digits",)
        if protected and not config.public_split:
            raise needs_public_rows(named)
        everything, rng = Split(np.arange(len(train)), _strata(train, "label")), np.random.default_rng(config.seed)
        rest, held = hold_out(everything, _TEST_SHARE, rng, stratified=not protected)
        if not len(held):
            raise ValueError(f"--data {named!r} has too few rows to split: no class has 3. Are the labels classes?")
        train, test = train.take(rest.x), train.take(held.x)
    # In an order of their own, so that a file that is written again gives every row to the same client.
    train = train.take(np.argsort(np.array(_row_digests(train)), kind="stable"))
    validation = parts["validation"] if len(parts["validation"]) else test
    classes = _classes(config, train, validation, test) if pool.task == "classification" else ()
    return Rows(train, validation, test, classes)


def own_clients(config: Any, train: Pool) -> tuple[np.ndarray, list[str]] | None:
    """Each row's client and the clients' names, if the data itself says."""
    if config.client_column is None and len(config.data) == 1:
        return None
    if not config.client_column and (empty := set(range(len(config.data))) - set(train.columns["site"].tolist())):
        raise ValueError(f"--data {config.data[min(empty)]!r} has no training rows, and a client needs one.")
    names = sorted(set(train.columns["client"]), key=_natural) if config.client_column else list(config.data)
    if config.clients not in (None, len(names)):
        raise ValueError(f"The data names {len(names)} clients, but --clients is {config.clients}. Leave it out.")
    return _strata(train, "client" if config.client_column else "site"), names


def _classes(config: Any, train: Pool, *held: Pool) -> tuple[str, ...]:
    learnt, shown = set(train.columns["label"].tolist()), {y for pool in held for y in pool.columns["label"].tolist()}
    if unknown := shown - learnt:
        raise ValueError(
            f"The label {min(unknown)!r} is in held-out rows but in no training row. Leave out a test part that has "
            "no true labels, and spell the labels alike."
        )
    if config.epsilon and not train.classes:
        check_classes_are_public(learnt, shown)
    if len(learnt) < 2:
        raise ValueError(f"--data must have at least 2 classes, got only {min(learnt)!r}.")
    return train.classes or tuple(sorted(learnt, key=_natural))


def _row_digests(pool: Pool) -> list[bytes]:
    columns = [column if name == "x" else column.tolist() for name, column in pool.columns.items() if name != "part"]
    rows = (
        [hashlib.sha256(v.tobytes()).hexdigest() if isinstance(v, np.ndarray) else v for v in row]
        for row in zip(*columns, strict=True)
    )
    return [hashlib.sha256(json.dumps(row).encode()).digest() for row in rows]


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
        if not exists(source):
            raise ValueError(f"--data must be 'digits', tfds:NAME, a file or a folder; {source!r} does not exist.")
        if (
            len(config.data) > 1
            and as_path(source).is_file()
            and parts_named(Path(os.path.basename(source))) - {"train"}
        ):
            raise ValueError(
                f"Several --data are one client each, but {source!r} is named like held-out rows. Put it in one "
                "folder with the training file, and pass that folder; or rename it."
            )
    if len(set(map(os.path.realpath, config.data))) < len(config.data):
        raise ValueError("--data names one source twice, which would spend its rows' budget twice.")
    first = config.data[0]
    if first != "digits" and table_files(first):
        wanted = Columns(config.task, config.text, config.label, config.client_column, config.partition_by)
        return text_pool(config.data, wanted)
    if as_path(first).is_file() and not first.lower().endswith(".npz"):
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

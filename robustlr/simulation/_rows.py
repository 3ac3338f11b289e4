"""Reads a federated run's rows, and decides which are public and who holds the others."""

import dataclasses
import hashlib
import json
from typing import Any

import jax
import numpy as np

from robustlr import federated
from robustlr.data import (
    TEST_SHARE,
    Pool,
    PublicSplit,
    Split,
    check_classes_are_public,
    check_declared,
    check_enough_people,
    column_name,
    discreetly,
    hold_out,
)
from robustlr.options import FederateConfig, JointOptions
from robustlr.simulation._sources import numbers_first, read_pool


@dataclasses.dataclass(frozen=True)
class Rows:
    """Only `train` is private. `validation` is `test`, unless the data has both parts."""

    train: Pool
    validation: Pool
    test: Pool
    classes: tuple[str, ...]

    @property
    def held_out(self) -> dict[str, Pool]:
        """By part, with each pool once."""
        return {"validation": self.validation} | ({} if self.test is self.validation else {"test": self.test})

    def digest(self, clients: Any, *, private: bool) -> str:
        """Under a budget it leaves out the training rows, as their digest would confirm a guess at any one of them."""
        digest = hashlib.sha256(json.dumps([clients, self.classes]).encode())
        for pool in (self.validation, self.test, *([] if private else [self.train])):
            digest.update(b"".join(row_digests(pool)))
        return digest.hexdigest()


def read_rows(config: FederateConfig, stored: dict[str, Any] | None = None) -> Rows:
    """`stored` is the run.json of a run that has begun."""
    named, protected = " ".join(config.data), config.epsilon is not None and config.data != ("digits",)
    public = (
        PublicSplit(named, config.seed, bool(config.public_split), by_name=stored is None or stored["splits_by_name"])
        if protected
        else None
    )
    with discreetly(public):
        pool = read_pool(config, public, stored["data"] if stored else None)
    told = pool.columns["part"]
    if "train" not in told:
        raise ValueError(f"--data {named!r} has no training rows. Name their file train, such as train.csv.")
    if public and not stored:
        check_declared(pool.held_files, config.public_parts)
    parts = public.parts(told.tolist(), pool.columns.get("person")) if public else _open_parts(pool, config.seed, named)
    if "train" not in parts:
        raise ValueError(f"--data {named!r} has too few people: all were held out. Add a public dev or test part.")
    train, validation, test = (pool.take(parts == name) for name in ("train", "validation", "test"))
    # In an order of their own, so that a file that is written again gives every row to the same client.
    train = train.take(np.argsort(np.array(row_digests(train)), kind="stable"))
    validation = validation if len(validation) else test
    classes = _classes(config, train, validation, test) if pool.task == "classification" else ()
    return Rows(train, validation, test, classes)


def public_rows(config: JointOptions, stored: dict[str, Any] | None) -> Rows:
    """A source's dev and test parts or, if it has neither, all of it. `train` is empty."""
    facts = stored["data"] if stored else None
    pool = read_pool(config, None, facts)
    if {"train"} < set(pool.columns["part"]) and config.data != ("digits",):  # Those rows may be a site's own.
        pool = read_pool(config, PublicSplit(config.data[0], config.seed, may_split=False), facts)
        check_declared(() if stored else pool.held_files, None, "--data")
    parts = pool.columns["part"]
    held = [pool.take(parts == name) for name in ("validation", "test") if name in parts] or [pool]
    classes: tuple[str, ...] = ()
    if pool.task == "classification":
        labels = {label for own in held for label in own.columns["label"].tolist()}
        if len(classes := pool.classes or tuple(sorted(labels, key=numbers_first))) < 2:
            raise ValueError(f"--data needs a public row of each class, invented if need be. All are {min(labels)!r}.")
    return Rows(pool.take(np.zeros(0, int)), held[0], held[-1], classes)


def _open_parts(pool: Pool, seed: int, named: str) -> np.ndarray:
    """Each row's part, where the labels may decide it."""
    parts = pool.columns["part"].astype("U10")
    if "test" not in parts:
        parts[parts == "validation"] = "test"
    if "test" not in parts:
        everything = Split(np.arange(len(pool)), _strata(pool, "label"), pool.people())
        parts[hold_out(everything, TEST_SHARE, np.random.default_rng(seed))[1].x] = "test"
        if "test" not in parts:
            check_enough_people(named, everything)
            raise ValueError(f"--data {named!r} has too few rows to split: no class has 3. Are the labels classes?")
    return parts


def own_clients(config: FederateConfig, train: Pool) -> tuple[np.ndarray, list[str]] | None:
    """Each row's client and the clients' names, if the data itself says."""
    if config.client_column is None and len(config.data) == 1:
        return None
    if not config.client_column and (empty := set(range(len(config.data))) - set(train.columns["site"].tolist())):
        raise ValueError(f"--data {config.data[min(empty)]!r} has no training rows, and a client needs one.")
    names = sorted(set(train.columns["client"]), key=numbers_first) if config.client_column else list(config.data)
    if config.clients not in (None, len(names)):
        raise ValueError(f"The data names {len(names)} clients, but --clients is {config.clients}. Leave it out.")
    owners = _strata(train, "client" if config.client_column else "site")
    if "person" in train.columns:
        _check_people_stay(config, train, owners, names)
    return owners, names


def _check_people_stay(config: FederateConfig, train: Pool, owners: np.ndarray, names: list[str]) -> None:
    """Each client's budget would be spent on the same person."""
    homes: dict[str, int] = {}
    for person, owner in zip(train.columns["person"].tolist(), owners.tolist(), strict=True):
        if (home := homes.setdefault(person, owner)) != owner:
            raise ValueError(
                f"The person {person!r:.60} has rows at the clients {names[home]!r} and {names[owner]!r}, and may be "
                "at only one. Move their rows to one, or rename them if they are two people."
            )
    if config.epsilon and column_name(config.client_column or "") == column_name(config.person_column or ""):
        raise ValueError(
            "--client-column and --person-column are one column, and the clients' names are public, so the report "
            "would list the people. Leave out --client-column."
        )


def _classes(config: FederateConfig, train: Pool, *held: Pool) -> tuple[str, ...]:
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
    return train.classes or tuple(sorted(learnt, key=numbers_first))


def row_digests(pool: Pool, without: tuple[str, ...] = ("part",)) -> list[bytes]:
    columns = [c if name == "x" else c.tolist() for name, c in pool.columns.items() if name not in without]
    rows = (
        [hashlib.sha256(v.tobytes()).hexdigest() if isinstance(v, np.ndarray) else v for v in row]
        for row in zip(*columns, strict=True)
    )
    return [hashlib.sha256(json.dumps(row).encode()).digest() for row in rows]


def divide(
    key: jax.Array, config: FederateConfig, train: Pool, owners: np.ndarray | None
) -> tuple[list[np.ndarray], list[int]]:
    """Each client's rows, and the number of them that it declares; under a budget for people, the number of those."""
    units = train.people()
    units, noun = (np.arange(len(train)), "rows") if units is None else (units, "people")
    count = int(units.max()) + 1
    if owners is None and config.clients > count:
        raise ValueError(f"--clients must be at most the {count:,} training {noun}, got {config.clients:,}.")
    if owners is None and config.epsilon and not config.public_labels:
        # A client's true size depends on the private rows, so each declares an equal share.
        share, spare = divmod(count, config.clients)
        sizes = [share + (client < spare) for client in range(config.clients)]
        return _grouped(_by_own_digest(train, config.clients, config.seed), config.clients), sizes
    if owners is None:
        owners = _skewed(key, config, train, units)
    clients = _grouped(owners, owners.max() + 1)
    return clients, [len(np.unique(units[rows])) if config.epsilon else len(rows) for rows in clients]


def _by_own_digest(train: Pool, clients: int, seed: int) -> np.ndarray:
    """A client for each row, which its person's name decides, or else its own inputs. No label or other row does."""
    unread = tuple(set(train.columns) - {"person"}) if "person" in train.columns else ("part", "label")
    digests = (hashlib.sha256(b"%d " % seed + row).digest() for row in row_digests(train, unread))
    return np.array([int.from_bytes(digest) % clients for digest in digests])


def _grouped(owners: np.ndarray, clients: int) -> list[np.ndarray]:
    return np.split(np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners, minlength=clients))[:-1])


def _skewed(key: jax.Array, config: FederateConfig, train: Pool, units: np.ndarray) -> np.ndarray:
    """A client for each row. The rows of one of the `units` go together, as the stratum that most of them have."""
    strata, shares = _strata(train, "stratum" if config.partition_by else "label"), None
    pairs, counts = np.unique(np.c_[units, strata], axis=0, return_counts=True)
    pairs = pairs[np.argsort(-counts, kind="stable")]
    usual = pairs[np.unique(pairs[:, 0], return_index=True)[1], 1]
    if config.shares is not None:
        if len(config.shares) != (count := (strata.max() + 1) * config.clients):
            raise ValueError(
                f"--shares needs {count} numbers, one for each class and client; got {len(config.shares)}."
            )
        shares = np.reshape(config.shares, (-1, config.clients))[np.unique(usual)]
    terms = {"concentration": config.concentration} if shares is None else {"shares": shares}
    owners = np.empty(len(usual), int)
    for client, own in enumerate(federated.partition(key, usual, clients=config.clients, **terms)):
        owners[own] = client
    return owners[units]


def _strata(pool: Pool, column: str) -> np.ndarray:
    """The column's values as numbers from 0; all 0 if there is no such column."""
    values = pool.columns.get(column, np.zeros(len(pool), int)).tolist()
    numbers = {value: number for number, value in enumerate(sorted(set(values), key=numbers_first))}
    return np.array([numbers[value] for value in values])

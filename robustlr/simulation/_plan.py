"""Turns options into a simulated run that is ready to start. Every mistake in them is found here."""

import dataclasses
import math
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from robustlr import privacy
from robustlr.models import READER_VERSION
from robustlr.options import ClientOptions, FederateConfig
from robustlr.simulation import _rows
from robustlr.simulation._learner import facts_of
from robustlr.simulation._setup import PURPOSES, Setup, make_learner, make_setup, resolved
from robustlr.store import RunPlan, plan_ledger, purpose_key

_MOST_EXACT_RATES = 32  # Beyond this many clients, rates are rounded down, so that they share their calibrations.


@dataclasses.dataclass(frozen=True)
class JointPlan(Setup, RunPlan):
    """The run of the party that holds the public rows and the run folder."""

    digest: str
    product: str

    def describe(self) -> dict[str, Any]:
        described = self.learner.description
        return described | {"data": described["data"] | {"sha256": self.digest}, "earlier_runs_sha256": {}}

    def private_rows(self) -> list[bytes]:
        return []

    def read_product(self, path: Path) -> object:
        return self.learner.read_product(path)


@dataclasses.dataclass(frozen=True)
class Plan(JointPlan):
    """A run with all its clients.

    Attributes:
        clients, sizes, names: Each one's training rows, its number of rows or people as it may be published, and its
            name.
        row_digests: Those of the training rows, which no file of a private run may hold.
        rates: Each one's sample rate.
        ledger: The empty one; None without privacy.
        label_counts: By client, if they may be recorded.
        public: What the guarantee takes as public, in words.
    """

    clients: list[np.ndarray]
    sizes: list[int]
    names: list[str]
    row_digests: list[bytes]
    rates: list[float]
    ledger: privacy.Ledger | None
    label_counts: list[dict[str, int]] | None
    public: list[str]

    def private_rows(self) -> list[bytes]:
        return self.row_digests


def make_plan(given: FederateConfig, stored: dict[str, Any] | None = None) -> Plan:
    """`stored` is the run.json of a run that has begun."""
    rows = _rows.read_rows(given, stored)
    owners, names = _rows.own_clients(given, rows.train) or (
        None,
        list(map(str, range(given.clients or ClientOptions.usual_values()["clients"]))),
    )
    facts, private = facts_of(rows.validation, rows.classes), given.epsilon is not None
    units = len(set(rows.train.columns["person"])) if given.unit == "person" else len(rows.train)
    config = resolved(given, stored, rows.test, facts, clients=len(names), rows=units)
    clients, sizes = _rows.divide(purpose_key(config.seed, PURPOSES, "partition"), config, rows.train, owners)
    learner = make_learner(config, facts, stored["reading"] if stored else READER_VERSION)
    setup = make_setup(config, facts, learner, {"train": rows.train} | rows.held_out)

    rates = [_rate(config.batch_size / size, exact=len(sizes) <= _MOST_EXACT_RATES) for size in sizes]
    counted = rows.classes and (config.unsafe_diagnostics or not private)
    return Plan(
        **vars(setup),
        clients=clients,
        sizes=sizes,
        names=names,
        row_digests=_rows.row_digests(rows.train) if private else [],
        rates=rates,
        ledger=plan_ledger(config, rates, setup.limits()),
        digest=rows.digest([sizes, names if private else None], private=private),
        label_counts=[dict(Counter(rows.train.columns["label"][own].tolist())) for own in clients] if counted else None,
        public=_public(config, rows, simulated=owners is None),
        product=learner.product,
    )


def _public(config: FederateConfig, rows: _rows.Rows, *, simulated: bool) -> list[str]:
    files = ", ".join(dict.fromkeys(rows.test.held_files))
    counted = "people in training" if config.unit == "person" else "training rows"
    return [
        f"the rows of {files}" if files else "the held-out rows",
        f"the number of {counted}" if simulated else "the clients' names and sizes",
        *(["the labels, and so the simulated partition"] if config.public_labels else []),
        *([] if "text" in rows.test.columns else ["the inputs' shape and range"]),
    ]


def _rate(wanted: float, *, exact: bool) -> float:
    return min(wanted if exact else 2 ** (math.floor(2 * math.log2(wanted)) / 2), 1.0)

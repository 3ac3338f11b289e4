"""Turns options into a federated run that is ready to start. Every mistake in them is found here."""

import dataclasses
import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

import jax
import numpy as np

from robustlr import federated, privacy
from robustlr._tree import PyTree
from robustlr.compression import factorize
from robustlr.data import Dataset, Split
from robustlr.models import (
    READER_VERSION,
    ZOO,
    default_head,
    is_import_path,
    is_pretrained,
    model_key,
    read_architecture,
)
from robustlr.options import ClientOptions, FederateConfig
from robustlr.simulation import _rows
from robustlr.simulation._array_learner import ArrayLearner
from robustlr.simulation._defaults import with_defaults
from robustlr.simulation._learner import Arrays, Learner
from robustlr.simulation._text_learner import TextLearner
from robustlr.store import RunPlan, has_stored_defaults, plan_ledger, purpose_key
from robustlr.tasks import TEXT_DECODER, TEXT_ENCODER, default_model
from robustlr.weights import Where, adapt, initialize, layers

_PURPOSES = "model", "adapters", "partition", "schedule", "server", "clients"
_MOST_EXACT_RATES = 32  # Beyond this many clients, rates are rounded down, so that they share their calibrations.


@dataclasses.dataclass(frozen=True)
class Plan(RunPlan):
    """Everything that a federated run is made of. `config` has every choice made.

    Attributes:
        params, first: The common start, and the first message.
        arrays: The encoded `train`, `validation` and `test` rows.
        clients, sizes, names: Each one's training rows, their number as it may be published, and its name.
        row_digests: Those of the training rows, which no file of a private run may hold.
        schedule: The clients of each round.
        rates: Each one's sample rate.
        ledger: The empty one; None without privacy.
        label_counts: By client, if they may be recorded.
        public: What the guarantee takes as public, in words.
    """

    config: FederateConfig
    learner: Learner
    federation: federated.Federation | federated.FeDLRT
    params: PyTree
    first: federated.Message
    arrays: dict[str, Arrays]
    clients: list[np.ndarray]
    sizes: list[int]
    names: list[str]
    row_digests: list[bytes]
    schedule: np.ndarray
    rates: list[float]
    ledger: privacy.Ledger | None
    digest: str
    label_counts: list[dict[str, int]] | None
    public: list[str]
    product: str

    def key(self, purpose: str) -> jax.Array:
        return purpose_key(self.config.seed, _PURPOSES, purpose)

    def describe(self) -> dict[str, Any]:
        described = self.learner.description
        return described | {"data": described["data"] | {"sha256": self.digest}, "earlier_runs_sha256": {}}

    def private_rows(self) -> list[bytes]:
        return self.row_digests

    def read_product(self, path: Path) -> object:
        return self.learner.read_product(path)


def make_plan(given: FederateConfig, stored: dict[str, Any] | None = None) -> Plan:
    """`stored` is the run.json of a run that has begun."""
    rows = _rows.read_rows(given, stored)
    owners, names = _rows.own_clients(given, rows.train) or (
        None,
        list(map(str, range(given.clients or ClientOptions.usual_values()["clients"]))),
    )
    name = given.model or _default_model(rows)
    pretrained = not is_import_path(name) and (is_pretrained(name) if not rows.is_text else name not in ZOO)
    if rows.is_text and not pretrained:
        raise ValueError(f"Text needs a pretrained --model, such as {TEXT_ENCODER}; got {name!r}.")
    decoder = rows.is_text and read_architecture(name).is_decoder
    generates = rows.train.task == "language-model" or (rows.train.task == "multiple-choice" and decoder)
    if rows.is_text and rows.classes and not (stored or given.preset):
        given = given.filled({"head": default_head(name, rows.classes)})
    config = (
        given
        if has_stored_defaults(given, stored)
        else with_defaults(
            given.filled({"model": name}),
            text=rows.is_text,
            pretrained=pretrained,
            generates=generates,
            clients=len(names),
            rows=len(rows.train),
        )
    )
    config = config.settled()
    clients, sizes = _rows.divide(purpose_key(config.seed, _PURPOSES, "partition"), config, rows.train, owners)
    schedule = federated.schedule(
        purpose_key(config.seed, _PURPOSES, "schedule"),
        clients=len(clients),
        per_round=config.per_round,
        rounds=config.rounds,
        balanced=config.sampling == "balanced",
    )
    key, reading = model_key(config.seed), stored["reading"] if stored else READER_VERSION
    learner = (
        TextLearner(key, config, rows, generates=generates, reading=reading)
        if rows.is_text
        else ArrayLearner(key, config, rows, pretrained=pretrained, reading=reading)
    )
    arrays = {part: learner.encode(getattr(rows, part), training=part == "train") for part in ("train", "validation")}
    arrays["test"] = arrays["validation"] if rows.test is rows.validation else learner.encode(rows.test, training=False)
    federation = _federation(config, learner, pretrained)
    params, first = federation.init(_start(config, learner, arrays["validation"], pretrained))

    private = config.epsilon is not None
    rates = [_rate(config.batch_size / size, exact=len(sizes) <= _MOST_EXACT_RATES) for size in sizes]
    steps = np.bincount(schedule.ravel(), minlength=len(sizes)) * sum(federation.exchanges(config.local_steps))
    counted = rows.classes and (config.unsafe_diagnostics or not private)
    return Plan(
        config=config,
        learner=learner,
        federation=federation,
        params=params,
        first=first,
        arrays=arrays,
        clients=clients,
        sizes=sizes,
        names=names,
        row_digests=_rows.row_digests(rows.train) if private else [],
        schedule=schedule,
        rates=rates,
        ledger=plan_ledger(config, rates, steps.tolist()),
        digest=rows.digest([sizes, names if private else None], private=private),
        label_counts=[dict(Counter(rows.train.columns["label"][own].tolist())) for own in clients] if counted else None,
        public=_public(config, rows, simulated=owners is None),
        product=learner.product,
    )


def _public(config: FederateConfig, rows: _rows.Rows, *, simulated: bool) -> list[str]:
    files = ", ".join(dict.fromkeys(rows.test.held_files))
    return [
        f"the rows of {files}" if files else "the held-out rows",
        "the number of training rows" if simulated else "the clients' names and sizes",
        *(["the labels, and so the simulated partition"] if config.public_labels else []),
        *([] if rows.is_text else ["the inputs' shape and range"]),
    ]


def _default_model(rows: _rows.Rows) -> str:
    if rows.is_text:
        return TEXT_ENCODER if rows.train.task == "classification" else TEXT_DECODER
    split = Split(rows.test.columns["x"], np.zeros(len(rows.test), np.int32))
    return default_model(Dataset(split, split, split, rows.classes, rows.test.bounds))


def _federation(config: FederateConfig, learner: Learner, pretrained: bool) -> federated.Federation | federated.FeDLRT:
    head = learner.head if config.train_head else None
    if config.method == "head-only" and head is None:
        raise ValueError("--method head-only needs a head to train, which this task or --no-train-head rules out.")
    if config.method == "dense":
        return federated.Federation("head-only", also=learner.everything)
    if config.method == "fedlrt":
        options = {name: getattr(config, name) for name in ("beta", "tolerance", "correction")}
        return federated.FeDLRT(also=head if pretrained else learner.everything, **options)
    rule = "ffa-lora" if config.method == "public-subspace" else config.method
    return federated.Federation(rule, also=head, period=config.period or 0, warmup=config.period_warmup or 0)


def _start(config: FederateConfig, learner: Learner, public: Arrays, pretrained: bool) -> PyTree:
    """Only public rows calibrate."""
    if config.method == "dense":
        return learner.params
    sample, key = learner.sample(public), purpose_key(config.seed, _PURPOSES, "adapters")
    model = learner.apply, learner.params, jax.tree.map(lambda x: x[:1], sample)
    options: dict[str, Any] = {
        "rank": config.rank,
        "where": _targets(config.targets or learner.targets, learner, model),
    }
    if config.method == "fedlrt":
        if pretrained or is_import_path(config.model):
            return factorize(*model, calibration=(sample,), **options)
        return initialize(key, *model, **options)
    calibration = (sample,) if config.method == "public-subspace" else None
    return adapt(key, *model, alpha=config.alpha, dora=bool(config.dora), calibration=calibration, **options)


def _targets(pattern: str | None, learner: Learner, model: Any) -> Where:
    """The kernels whose paths match, but never the head's or an embedding table."""
    if pattern is None:
        return None
    paths = [layer.path for layer in layers(*model) if layer.kind in ("matrix", "convolution")]
    paths = [path for path in paths if not (learner.head and re.search(learner.head, path))]
    try:
        chosen = set(filter(re.compile(pattern).search, paths))
    except re.error as error:
        raise ValueError(f"--targets must be a regular expression, got {pattern!r}: {error}.") from None
    if not chosen:
        raise ValueError(f"--targets {pattern!r} matches no kernel. The last are {', '.join(paths[-7:])}.")
    return lambda layer: layer.path in chosen


def _rate(wanted: float, *, exact: bool) -> float:
    return min(wanted if exact else 2 ** (math.floor(2 * math.log2(wanted)) / 2), 1.0)

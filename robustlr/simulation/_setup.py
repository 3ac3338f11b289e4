"""What all parties to a federation share, simulated or real: the model, the method and the common start."""

import dataclasses
import functools
import re
from typing import Any

import jax
import numpy as np

from robustlr import federated
from robustlr._checks import checked_pattern
from robustlr._tree import PyTree
from robustlr.compression import factorize
from robustlr.data import Dataset, Pool, Split
from robustlr.models import ZOO, default_head, is_import_path, is_pretrained, model_key, read_architecture
from robustlr.options import JointOptions
from robustlr.simulation._array_learner import ArrayLearner
from robustlr.simulation._defaults import ConfigT, with_defaults
from robustlr.simulation._learner import Arrays, Facts, Learner, is_text
from robustlr.simulation._text_learner import TextLearner
from robustlr.store import has_stored_defaults, purpose_key
from robustlr.tasks import TEXT_DECODER, TEXT_ENCODER, default_model
from robustlr.weights import Where, adapt, initialize, layers

PURPOSES = "model", "adapters", "partition", "schedule", "server", "clients"


@dataclasses.dataclass(frozen=True)
class Setup:
    """One party's view of a run. `config` has every choice made.

    Attributes:
        params, first: The common start, and the first message.
        arrays: The encoded rows that this party holds: `train`, or `validation` and `test`, or all three.
        schedule: The clients of each round.
    """

    config: JointOptions
    learner: Learner
    federation: federated.Federation | federated.FeDLRT
    params: PyTree
    first: federated.Message
    arrays: dict[str, Arrays]
    schedule: np.ndarray

    @property
    def exchanges(self) -> tuple[int, ...]:
        return self.federation.exchanges(self.config.local_steps)

    def key(self, purpose: str, *numbers: int) -> jax.Array:
        return functools.reduce(jax.random.fold_in, numbers, purpose_key(self.config.seed, PURPOSES, purpose))

    def learning_rate(self, index: int) -> float:
        config = self.config
        return config.learning_rate * (1 - index / config.rounds if config.schedule == "linear" else 1)

    def limits(self) -> list[int]:
        """The gradients that each client computes in the whole run."""
        return (np.bincount(self.schedule.ravel(), minlength=self.config.clients) * sum(self.exchanges)).tolist()


def resolved(
    given: ConfigT, stored: dict[str, Any] | None, public: Pool, facts: Facts, *, clients: int, rows: int = 1
) -> ConfigT:
    """The options with their defaults. `stored` is the run.json of a run that has begun."""
    name = given.model or _default_model(public, facts)
    pretrained = _is_pretrained(name, facts)
    if is_text(facts) and not pretrained:
        raise ValueError(f"Text needs a pretrained --model, such as {TEXT_ENCODER}; got {name!r}.")
    if is_text(facts) and facts["classes"] and not (stored or given.preset == "paper"):
        given = given.filled({"head": default_head(name, facts["classes"])})
    if has_stored_defaults(given, stored):
        return given.settled()
    kind = {"text": is_text(facts), "pretrained": pretrained, "generates": _generates(name, facts)}
    return with_defaults(given.filled({"model": name}), clients=clients, rows=rows, **kind).settled()


def make_learner(config: JointOptions, facts: Facts, reading: int) -> Learner:
    key = model_key(config.seed)
    if is_text(facts):
        return TextLearner(key, config, facts, generates=_generates(config.model, facts), reading=reading)
    return ArrayLearner(key, config, facts, pretrained=_is_pretrained(config.model, facts), reading=reading)


def make_setup(config: JointOptions, facts: Facts, learner: Learner, pools: dict[str, Pool]) -> Setup:
    """Only public rows calibrate the start. Without them it has the right shapes, and its values must be replaced."""
    arrays = {part: learner.encode(pool, training=part == "train") for part, pool in pools.items()}
    if config.unit == "person":
        arrays["train"]["person"] = pools["train"].people()
    if "validation" in arrays:
        arrays.setdefault("test", arrays["validation"])
        sample = learner.sample(arrays["validation"])
    else:
        sample = jax.tree.map(np.ones_like, learner.sample(arrays["train"]))
    pretrained = _is_pretrained(config.model, facts)
    federation = _federation(config, learner, pretrained)
    params, first = federation.init(_start(config, learner, sample, pretrained, calibrates="validation" in arrays))
    schedule = federated.schedule(
        purpose_key(config.seed, PURPOSES, "schedule"),
        clients=config.clients,
        per_round=config.per_round,
        rounds=config.rounds,
        balanced=config.sampling == "balanced",
    )
    return Setup(config, learner, federation, params, first, arrays, schedule)


def _is_pretrained(name: str, facts: Facts) -> bool:
    return not is_import_path(name) and (name not in ZOO if is_text(facts) else is_pretrained(name))


def _generates(name: str, facts: Facts) -> bool:
    return facts["task"] == "language-model" or (
        facts["task"] == "multiple-choice" and read_architecture(name).is_decoder
    )


def _default_model(public: Pool, facts: Facts) -> str:
    if is_text(facts):
        return TEXT_ENCODER if public.task == "classification" else TEXT_DECODER
    split = Split(public.columns["x"], np.zeros(len(public), np.int32))
    return default_model(Dataset(split, split, split, facts["classes"], public.bounds))


def _federation(config: JointOptions, learner: Learner, pretrained: bool) -> federated.Federation | federated.FeDLRT:
    head, momentum = learner.head if config.train_head else None, config.server_momentum or 0.0
    if config.method == "head-only" and head is None:
        raise ValueError("--method head-only needs a head to train, which this task or --no-train-head rules out.")
    if config.method == "dense":
        return federated.Federation("head-only", also=learner.everything, momentum=momentum)
    if config.method == "fedlrt":
        options = {name: getattr(config, name) for name in ("beta", "tolerance", "correction")}
        return federated.FeDLRT(also=head if pretrained else learner.everything, **options)
    rule = "ffa-lora" if config.method == "public-subspace" else config.method
    period, warmup = config.period or 0, config.period_warmup or 0
    return federated.Federation(rule, also=head, period=period, warmup=warmup, momentum=momentum)


def _start(config: JointOptions, learner: Learner, sample: Any, pretrained: bool, *, calibrates: bool) -> PyTree:
    if config.method == "dense":
        return learner.params
    key, calibration = purpose_key(config.seed, PURPOSES, "adapters"), (sample,) if calibrates else None
    model = learner.apply, learner.params, jax.tree.map(lambda x: x[:1], sample)
    options: dict[str, Any] = {
        "rank": config.rank,
        "where": _targets(config.targets or learner.targets, learner, model),
    }
    if config.method == "fedlrt":
        if pretrained or is_import_path(config.model):
            return factorize(*model, calibration=calibration, **options)
        return initialize(key, *model, **options)
    calibration = calibration if config.method == "public-subspace" else None
    return adapt(key, *model, alpha=config.alpha, dora=bool(config.dora), calibration=calibration, **options)


def _targets(pattern: str | None, learner: Learner, model: Any) -> Where:
    """The kernels whose paths match, but never the head's or an embedding table."""
    if pattern is None:
        return None
    paths = [layer.path for layer in layers(*model) if layer.kind in ("matrix", "convolution")]
    paths = [path for path in paths if not (learner.head and re.search(learner.head, path))]
    chosen = set(filter(checked_pattern("--targets", pattern).search, paths))
    if not chosen:
        raise ValueError(f"--targets {pattern!r} matches no kernel. The last are {', '.join(paths[-7:])}.")
    return lambda layer: layer.path in chosen

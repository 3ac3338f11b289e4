"""A run of `compress` that is ready to start. Every mistake in its options is found here, before any long work."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from robustlr._tree import PyTree
from robustlr.compression import Budget, candidates
from robustlr.data import PADDING, Dataset, Split, fingerprint, for_pixels, image_side, is_text, text_lengths
from robustlr.deploy import FinishedRun, estimate_size, require_onnx
from robustlr.models import READER_VERSION, Network
from robustlr.options import CompressConfig, flag
from robustlr.runtime import Devices
from robustlr.store import RunPlan, digest, purpose_key
from robustlr.tasks import Task
from robustlr.training._compress._source import Source, open_source

_PURPOSES = "calibration", "recovery"
_MOST_EXAMPLES = 512
_LEAST_EXAMPLES = 64
_ENTRIES = {"text": 2**14, "other": 2**24}  # Of all calibration examples together, as tokens or as numbers.
_ENTRIES_AT_ONCE = {"text": 2**11, "language model": 2**10, "other": 2**20}
_CHANNELS_AT_ONCE = 8  # Runtimes convolve blocks of channels.


@dataclasses.dataclass(frozen=True)
class Plan(RunPlan):
    """`config` has every choice made."""

    config: CompressConfig
    source: Source
    devices: Devices
    ledger: None = None
    product: str = "model"

    @property
    def dataset(self) -> Dataset:
        return self.source.dataset

    @property
    def task(self) -> Task:
        return self.source.task

    @property
    def network(self) -> Network:
        return self.source.network

    def key(self, purpose: str) -> jax.Array:
        return purpose_key(self.config.seed, _PURPOSES, purpose)

    def describe(self) -> dict[str, Any]:
        return self._description

    @functools.cached_property
    def _description(self) -> dict[str, Any]:
        dataset, weights = self.dataset, digest([self.network.params, self.network.state])
        shape, bounds = dataset.input_shape, dataset.bounds
        recipe = dataset.preprocessing or for_pixels(shape, bounds)
        facts = {"sha256": fingerprint(dataset), "input_shape": shape, "bounds": bounds, "preprocessing": recipe}
        return self.source.built | {
            "data": facts | self.task.facts(),
            "earlier_runs_sha256": {"run" if self.config.run else "model": weights},
            "private_data": self.source.protection and self.source.protection["data"],
        }

    def private_rows(self) -> Iterable[bytes]:
        return ()

    def as_run(self, params: PyTree) -> FinishedRun:
        """The model with `params`, as `open_run` will give it."""
        description, text = {"command": "compress", "config": vars(self.config), **self.describe()}, self.source.text
        text = text and dataclasses.replace(text, params=params)
        return FinishedRun(description, self.network, params, self.network.state, text)

    def outputs(self, params: PyTree, state: PyTree, x: jax.Array) -> jax.Array:
        """The model's, in float32. A language model's are zero for padding."""
        outputs = self.network.infer(params, state, x).astype("float32")
        return outputs * (x != PADDING)[..., None] if self.task.generates else outputs

    @functools.cached_property
    def calibration(self) -> list[np.ndarray]:
        """Training inputs in batches of one shape. Texts are the longer ones, which waste less on padding."""
        train, count = self.dataset.train, self.config.calibration_examples
        order, width = np.random.default_rng(self.config.seed).permutation(len(train)), _width(train)
        if width:
            order = order[np.argsort(2 * text_lengths(train.x)[order] <= width, kind="stable")]
        kind = "language model" if self.task.generates else "text" if width else "other"
        size = count // math.ceil(count / max(_ENTRIES_AT_ONCE[kind] // _entries(train), 1))
        batches = (train.take(order[start : start + size]).inputs() for start in range(0, count - size + 1, size))
        return [x[:, :width] if width else x for x in batches]

    @functools.cached_property
    def budget(self) -> Budget:
        inputs = self.network.state, self.calibration[0]
        found = candidates(self.outputs, self.network.params, inputs)
        return dataclasses.replace(found, multiple=_CHANNELS_AT_ONCE, speed=self.config.speed)

    @functools.cached_property
    def size(self) -> float:
        """The parameters that may be kept. Under --megabytes it is an estimate, which the file itself then corrects."""
        config, budget = self.config, self.budget
        if config.compression is not None:
            if (size := (1 - config.compression) * budget.dense) < budget.least:
                most = math.floor(10_000 * (1 - budget.least / budget.dense)) / 10_000
                raise ValueError(
                    f"--compression must be at most {most} for this model, which keeps {budget.least:,} of its "
                    f"{budget.dense:,} parameters even at rank 1; got {config.compression}."
                )
            return size
        fixed, each = estimate_size(self.as_run(self.network.params), quantize=config.quantize)
        if (size := (1e6 * (config.megabytes or 0) - fixed) / each) < budget.least:
            raise ValueError(
                f"--megabytes must be at least {math.ceil((fixed + each * budget.least) / 1e3) / 1e3:g} for this "
                f"model; got {config.megabytes:g}." + " --quantize int8 may allow less." * (config.quantize == "none")
            )
        return size


def make_plan(config: CompressConfig, stored: dict[str, Any] | None = None) -> Plan:
    """`stored` is the run.json of a run that has begun."""
    if config.quantize != "none":
        require_onnx(f"--quantize {config.quantize}")
    source, devices = open_source(config, stored["reading"] if stored else READER_VERSION), Devices(local=True)
    config, dataset, task = source.config, source.dataset, source.task
    if not len(dataset.validation):
        raise ValueError("compress needs a validation split to judge its recovery by. Raise --validation.")
    entries, rows = _entries(dataset.train), len(dataset.train)
    usual = _ENTRIES["text" if task.reads_text else "other"] // entries
    batch_size = min(4 if task.generates else 32, rows)
    defaults = {
        "calibration_examples": min(max(usual, _LEAST_EXAMPLES), _MOST_EXAMPLES, rows),
        "recover_steps": 200 if task.generates else 1000,
        "batch_size": max(batch_size // devices.count, 1) * devices.count,
        "augment": "shift-flip" if image_side(dataset) >= 24 else "none",
    }
    config = config.filled(defaults).settled()
    for name in ("calibration_examples", "batch_size"):
        if (count := getattr(config, name)) > rows:
            raise ValueError(f"{flag(name)} must be at most the {rows:,} training examples, got {count:,}.")
    if config.batch_size % devices.count:
        raise ValueError(f"--batch-size must be a multiple of the {devices.count} devices, got {config.batch_size}.")
    if config.augment != "none" and len(dataset.input_shape) != 3:
        raise ValueError(f"--augment {config.augment} needs images, got examples of shape {dataset.input_shape}.")
    plan = Plan(config, source, devices)
    plan.size  # noqa: B018  # Refuses a size that cannot be reached.
    return plan


def _width(split: Split) -> int | None:
    """The tokens that hold nearly every text; None for other inputs."""
    return math.ceil(np.quantile(text_lengths(split.x), 0.95)) if is_text(split.x) else None


def _entries(split: Split) -> int:
    return _width(split) or math.prod(split.x.shape[1:])

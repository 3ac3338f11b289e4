"""A run of `compress` that is ready to start."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from robustlr._tree import PyTree
from robustlr.compression import Budget, candidates
from robustlr.data import PADDING, Dataset, Split, fingerprint, for_pixels, is_text, text_lengths
from robustlr.deploy import FinishedRun, estimate_size
from robustlr.models import Network
from robustlr.options import CompressConfig
from robustlr.runtime import Devices
from robustlr.store import RunPlan, digest, purpose_key
from robustlr.tasks import Task
from robustlr.training._compress._source import Source

_PURPOSES = "calibration", "recovery"
_ENTRIES_AT_ONCE = {"text": 2**11, "language model": 2**10, "other": 2**20}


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
            "protection": self.source.protection,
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
        size = count // math.ceil(count / max(_ENTRIES_AT_ONCE[kind] // entries_of(train), 1))
        batches = (train.take(order[start : start + size]).inputs() for start in range(0, count - size + 1, size))
        return [x[:, :width] if width else x for x in batches]

    @functools.cached_property
    def budget(self) -> Budget:
        inputs = self.network.state, self.calibration[0]
        found = candidates(self.outputs, self.network.params, inputs)
        return dataclasses.replace(found, speed=self.config.speed)

    @functools.cached_property
    def size(self) -> float:
        """The parameters that may be kept. Under --megabytes it is an estimate, which the file itself then corrects."""
        config, budget = self.config, self.budget
        if config.compression is not None:
            return (1 - config.compression) * budget.dense
        fixed, each = estimate_size(self.as_run(self.network.params), quantize=config.quantize)
        return max((1e6 * (config.megabytes or 0) - fixed) / each, budget.least)


def _width(split: Split) -> int | None:
    """The tokens that hold nearly every text; None for other inputs."""
    return math.ceil(np.quantile(text_lengths(split.x), 0.95)) if is_text(split.x) else None


def entries_of(split: Split) -> int:
    return _width(split) or math.prod(split.x.shape[1:])

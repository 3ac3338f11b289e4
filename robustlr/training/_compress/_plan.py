"""A run of `compress` that is ready to start."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from robustlr._tree import PyTree
from robustlr.compression import Budget
from robustlr.data import Dataset, fingerprint, for_pixels
from robustlr.deploy import FinishedRun
from robustlr.models import Network
from robustlr.options import CompressConfig
from robustlr.runtime import Devices
from robustlr.store import RunPlan, digest, purpose_key
from robustlr.tasks import Task
from robustlr.training._compress._source import Source

_PURPOSES = "calibration", "recovery", "attacks"


@dataclasses.dataclass(frozen=True)
class Plan(RunPlan):
    """`config` has every choice made.

    Attributes:
        size: The parameters that may be kept. Under --megabytes it is an estimate, which the file itself then corrects.
    """

    config: CompressConfig
    source: Source
    devices: Devices
    calibration: list[np.ndarray]
    budget: Budget
    size: float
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

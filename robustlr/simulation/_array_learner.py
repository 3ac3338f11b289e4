"""Federated classification of images or features."""

import re
from pathlib import Path
from typing import Any

import jax
import numpy as np

from robustlr._tree import PyTree
from robustlr.data import Batch, Pool, as_inputs, scoring_batches
from robustlr.models import build, find_checkpoint
from robustlr.options import JointOptions
from robustlr.simulation._learner import CALIBRATION_ROWS, Arrays, Facts, Learner, class_numbers
from robustlr.store import save_model
from robustlr.tasks import Classification
from robustlr.weights import densify, factored, layers


class ArrayLearner(Learner):
    """The model is in inference mode throughout, which freezes BatchNorm."""

    product = "model"

    def __init__(self, key: jax.Array, config: JointOptions, facts: Facts, *, pretrained: bool, reading: int) -> None:
        classes, shape = tuple(facts["classes"]), tuple(facts["input_shape"])
        self.task, self._microbatch = Classification(classes), config.microbatch or 16
        architecture = find_checkpoint(config.model, reading).architecture if pretrained else config.model
        if pretrained and facts["bounds"] is None:
            raise ValueError(f"model {config.model!r} needs images with pixels in [0, 1], or whole numbers up to 255.")
        scales: dict[str, Any] = {name: np.array(facts[name], np.float32) for name in ("mean", "std")}
        self._network = build(key, config.model, shape, len(classes), classes=classes, reading=reading, **scales)
        self.params, self.targets, self.everything = self._network.params, None, "."
        listed = layers(self.apply, self.params, np.zeros((1, *shape), np.float32))
        last = [layer for layer in listed if layer.multiply_adds and layer.parameters][-1]
        self.head = f"^{re.escape(last.path.rpartition('/')[0] or last.path)}(/|$)"
        data = {name: facts[name] for name in ("input_shape", "bounds", "preprocessing")} | self.task.facts()
        self.description = {"architecture": architecture, "reading": reading, "model_seed": config.seed, "data": data}

    def encode(self, pool: Pool, *, training: bool) -> Arrays:
        return {"x": pool.columns["x"], "y": class_numbers(pool, self.task.classes)}

    def apply(self, params: PyTree, inputs: Any) -> jax.Array:
        return self._network.infer(params, self._network.state, inputs)

    def sample(self, public: Arrays) -> Any:
        return as_inputs(public["x"][:CALIBRATION_ROWS])

    def score(self, params: PyTree, batch: Arrays, key: jax.Array | None = None) -> jax.Array:
        apply = factored(self.apply, convolutions="auto" if key is None else "patches")
        return self.task.score(apply(params, as_inputs(batch["x"])), batch["y"])

    def batching(self, train: Arrays, *, fill: bool = True) -> tuple[Any, np.ndarray | None]:
        return self._microbatch, None

    def batches(self, arrays: Arrays) -> list[Batch]:
        return scoring_batches(arrays["x"], 4 * self._microbatch)

    def export(self, path: Path, params: PyTree) -> None:
        save_model(path, densify(params), self._network.state)

"""What a run of `train` on text reads, and the defaults that suit a transformer."""

import dataclasses
from typing import Any

import jax

from robustlr.data import Dataset
from robustlr.models import TextModel
from robustlr.options import Config, SolverOptions
from robustlr.tasks import Task, load_fine_tuning, load_text
from robustlr.training._earlier_run import EarlierRun

_EPOCHS = 3
_TOKENS_AT_ONCE = 2048
_RATES = {"adamw": 1e-4, "muon": 1e-3, "sgd": 1e-2}
_FACTORS_RATE = 3  # Times those. Truncation has moved the weights, and they have further to go.
_WIDTH_OVER_RANK = 4


def read_text(
    config: Config, warm: EarlierRun | None, teacher: EarlierRun | None, reading: int
) -> tuple[Dataset, Task, TextModel]:
    """The data, its task, and the model to start from, with dense kernels."""
    config.refuse(["width", *SolverOptions.names()], "has no meaning for a text model. Leave it out.")
    if config.augment not in (None, "none"):
        raise ValueError(f"--augment {config.augment} moves the pixels of images, and this is text. Leave it out.")
    if warm and warm.text:
        return *load_text(config, warm.text), dataclasses.replace(warm.text, params=warm.network.params)
    if teacher and teacher.text:
        return load_fine_tuning(config.filled({"task": teacher.task.name}), config.model, reading, teacher.task.classes)
    return load_fine_tuning(config, config.model, reading)


def text_defaults(config: Config, dataset: Dataset, task: Task, model: TextModel) -> dict[str, Any]:
    """A language model's batch is small, as its logits are large."""
    size = min(max(_TOKENS_AT_ONCE // dataset.input_shape[0], 1), 8) if task.generates else 32
    defaults = {
        "epochs": _EPOCHS,
        "batch_size": min(max(size, jax.device_count()), len(dataset.train)),
        "rank": max(model.parse_architecture.width // _WIDTH_OVER_RANK, 1),
        "tolerance": 0.02,
        "kernel_scale": 1.0,
        "max_tokens": (dataset.preprocessing or {})["max_tokens"],
    }
    if config.optimizer in _RATES:
        defaults["learning_rate"] = _RATES[config.optimizer] * (_FACTORS_RATE if config.has_factors else 1)
    return defaults

"""The defaults of a training run that follow from its data and its other options."""

import dataclasses
import math
from typing import Any

from robustlr.data import Dataset, channel_statistics, default_radii, image_side, is_colour, public_view
from robustlr.models import is_import_path
from robustlr.options import Unchosen, filled, private_defaults
from robustlr.training import _adversarial, _methods, _second_order
from robustlr.training._config import Config
from robustlr.training._presets import PRESETS, TUNED, TUNED_RATES

_SHORT_RUN_STEPS = 1000
_LARGE_SET = 10_000
_DROWNING = 0.7  # The radius, in the data's standard deviations, beyond which N-FGSM's noise hides the example.
_BENCHMARK_RADII = {"linf": 8 / 255, "l2": 0.5}  # Those of CIFAR-10.


def with_defaults(
    config: Config, dataset: Dataset, *, pretrained: bool, inherited: dict[str, Any] | None = None
) -> Config:
    """`config` with every choice made, but for a rank that `compression` or a warm start decides."""
    fine_tuning = config.start != "scratch" if config.start else pretrained
    if isinstance(config.optimizer, Unchosen) and config.preset == "robust" and not fine_tuning:
        config = dataclasses.replace(config, optimizer="muon")
    sgd = config.optimizer == "sgd"
    batch_size = config.batch_size or min(64 if len(dataset.train) >= _LARGE_SET else 32, len(dataset.train))
    if config.epsilon:  # Noise is added once a step, so large batches pay.
        batch_size = config.batch_size or min(2 ** (len(dataset.train) // 8).bit_length(), 512, len(dataset.train))
    long = config.epochs * (len(dataset.train) // batch_size) > _SHORT_RUN_STEPS
    # The paper's beta goes with its rate of 0.001: held at a higher one, it lets truncation undo what was learnt.
    rates = (1e-3, 3e-3) if config.optimizer != "muon" else (1e-2, 3e-2)
    defaults: dict[str, Any] = {
        "batch_size": batch_size,
        "learning_rate": 0.05 if sgd else rates[0] if fine_tuning and long else rates[1],
        "warmup": 0.05,
        "weight_decay": 5e-4 if sgd else 0.01,
        "augment": "shift" if is_colour(dataset) and image_side(dataset) >= 24 else "none",
        "eps": default_radii(_readable(config, dataset), config.norm),
        "rank": 32,
        "tolerance": 0.1,
        "beta": 0.075 if fine_tuning else 0.003,
        "start": "calibration",
        "coefficient_steps": 9,
        "settle": 0.1,
        "moments": "transport",
        "idle_pass": False,
        "regularize_ends": False,
        "band": 0.5,
        "sparsity": 0.01,
        **(private_defaults(len(dataset.train)) if config.epsilon else {}),
        **({"teacher_share": 0.5, "temperature": 2.0} if config.teacher else {}),
        **(inherited or {}),
        **_preset(config, dataset, has_ranks=bool(inherited)),
        **_second_order.DEFAULTS.get(config.optimizer, {}),
    }
    if not pretrained and not is_import_path(config.model or ""):  # Nothing tells whether a user's model is trained.
        defaults["start"] = "scratch"
    if config.method in ("dlrt", "simultaneous"):
        defaults |= {"beta": 0.0, "regularize_ends": False}
    sized = config.compression is not None or "compression" in defaults
    unused = _methods.unused_options(config.method) + ["rank", "tolerance"] * sized
    config = filled(config, {name: value for name, value in defaults.items() if name not in unused})
    if config.augment != "none" and len(dataset.input_shape) != 3:
        raise ValueError(f"--augment {config.augment} needs images, got examples of shape {dataset.input_shape}.")
    if config.batch_size and config.batch_size > len(dataset.train):
        raise ValueError(
            f"--batch-size must be at most the {len(dataset.train)} training examples, got {config.batch_size}."
        )
    return filled(config, _adversarial.defaults(config, dataset)) if config.adversarial else config


def _preset(config: Config, dataset: Dataset, *, has_ranks: bool) -> dict[str, Any]:
    options = dict(PRESETS.get(config.preset or "", {}))
    if config.rank is not None or config.tolerance is not None or has_ranks:
        options.pop("compression", None)
    if config.keep == "best":
        options.pop("monitor_examples", None)
    readable = _readable(config, dataset)
    if config.preset == "compress":
        options["eps"] = default_radii(readable, config.norm)[1]
        if config.eps and config.eps[0] > options["eps"]:  # Plain FGSM overfits at larger radii.
            options["adversarial"] = _objective_for(config.eps[0], config.norm, readable)
    elif config.preset == "robust":
        colour = is_colour(dataset)
        options["eps"] = _BENCHMARK_RADII[config.norm] if colour else default_radii(readable, config.norm)[2]
        options["adversarial"] = _objective_for(config.eps[0] if config.eps else options["eps"], config.norm, readable)
        if colour and config.model in ("cnn", "smooth-cnn") and len(dataset.train) >= _LARGE_SET:  # As it was tuned.
            options |= TUNED | TUNED_RATES.get(config.optimizer, {})
            # The bounded loss would upset another term's weight, and is slow to start among many classes.
            alone = config.adversarial in (None, "fgsm", "rs-fgsm", "n-fgsm", "pgd", "free")
            if not alone or config.teacher or config.penalty or len(dataset.classes) > 10:
                del options["loss_exponent"]
    return options


def _objective_for(eps: float, norm: str, dataset: Dataset) -> str:
    """N-FGSM trains on points that are up to three radii away, which only a small radius can afford."""
    per_entry = eps if norm == "linf" else eps / math.sqrt(math.prod(dataset.input_shape))
    return "n-fgsm" if per_entry <= _DROWNING * channel_statistics(dataset.train)[1].min() else "pgd"


def _readable(config: Config, dataset: Dataset) -> Dataset:
    """Under a budget, no default may follow from a training row."""
    return public_view(dataset) if config.epsilon else dataset

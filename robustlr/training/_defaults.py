"""The defaults of a training run that follow from its data and its other options."""

import dataclasses
import math
from typing import Any

from robustlr.data import Dataset, channel_statistics, default_radii, image_side, is_colour
from robustlr.models import is_import_path
from robustlr.options import (
    ELLE_PAPER,
    PRESETS,
    SECOND_ORDER,
    TUNED,
    TUNED_RATES,
    Config,
    LowRankOptions,
    ModelOptions,
    OptimizerOptions,
    PrivacyOptions,
    unused_options,
)
from robustlr.tasks import readable, training_size
from robustlr.training import _adversarial

_SHORT_RUN_STEPS = 1000
_LARGE_SET = 10_000
_FACTORS_SCALE, _DENSE_SCALE = 3.0, 4.0  # Truncation has moved the weights, and they have further to go.
# To fine-tune factors on pictures. Decay, rate and steps multiply to a constant, so that long runs shrink no further.
_DECAY_OF_A_RUN, _MOST_DECAY = 0.6, 0.5
_DROWNING = 0.7  # The radius, in the data's standard deviations, beyond which N-FGSM's noise hides the example.
_BENCHMARK_RADII = {"linf": 8 / 255, "l2": 0.5}  # Those of CIFAR-10.


# For a pretrained image model. Its features need far more directions than a tolerance leaves them.
A_TENTH = {"compression": 0.9, "settle": 0.8}


def has_no_size(config: Config) -> bool:
    """Whether the ranks adapt, and no option or preset bears on them."""
    bearing = "compression", "rank", "tolerance", "freeze", "train_only"
    sized = any(map(config.is_given, bearing)) or PRESETS.get(config.preset or "", {}).keys() & bearing
    return config.adapts_ranks and config.start != "scratch" and not sized


def with_defaults(
    config: Config,
    dataset: Dataset,
    *,
    pretrained: bool,
    inherited: dict[str, Any] | None = None,
    own: dict[str, Any] | None = None,
) -> Config:
    """`config` with every choice made, but for a rank that `compression` or a warm start decides.

    `inherited` are the defaults of a warm start, and `own` those of the kind of model.
    """
    fine_tuning = config.start != "scratch" if config.start else pretrained
    if config.preset == "robust" and not fine_tuning:
        config = config.filled({"optimizer": "muon"})
    rows, usual_scale = training_size(dataset, config), _FACTORS_SCALE if config.has_factors else _DENSE_SCALE
    if inherited and inherited.get("kernel_scale") in (_FACTORS_SCALE, _DENSE_SCALE):  # The method may have changed.
        inherited = inherited | {"kernel_scale": usual_scale}
    defaults = {
        **LowRankOptions.usual_values(),
        **ModelOptions.usual_values(),
        **PrivacyOptions.usual_values(),
        **config.privacy_defaults(rows),
        **_optimizer_defaults(config, rows, fine_tuning=fine_tuning),
        "augment": "shift" if is_colour(dataset) and image_side(dataset) >= 24 else "none",
        "eps": default_radii(readable(dataset, config), config.norm) if config.eps is None else config.eps,
        "kernel_scale": usual_scale if fine_tuning else 0.0,  # An initialiser's norm says nothing of the final one.
        **(own or {}),
        **(inherited or {}),
        **_preset(config, dataset, has_ranks="rank" in (inherited or {})),
        **SECOND_ORDER.get(config.optimizer, {}),
    }
    if not pretrained and not is_import_path(config.model or ""):  # Nothing tells whether a user's model is trained.
        defaults["start"] = "scratch"
    # A private gradient is clipped and noised in the kernels' own units, whatever the optimizer sees.
    if (config.start or defaults["start"]) == "scratch" or config.sets_own_scale or config.epsilon:
        defaults["kernel_scale"] = 0.0
    if config.method in ("dlrt", "simultaneous"):
        defaults |= {"beta": 0.0, "regularize_ends": False}
    sized = config.compression is not None or "compression" in defaults
    unused = unused_options(config.method) + config.unused_by_model() + ["rank", "tolerance"] * sized
    decay_is_ours = not any(map(config.is_given, ("weight_decay", "freeze", "train_only")))
    config = config.filled({name: value for name, value in defaults.items() if name not in unused})
    steps = config.epochs * max(rows // config.batch_size, 1)
    if config.adversarial:
        return config.filled(_adversarial.defaults(config, dataset, steps, paper=config.preset == ELLE_PAPER))
    if decay_is_ours and config.adapts_ranks and config.kernel_scale and config.optimizer == "adamw":
        return _with_more_decay(config, steps) if image_side(dataset) else config
    return config


def _with_more_decay(config: Config, steps: int) -> Config:
    """Without an attack to train against, small weights are what adds robustness."""
    decay = min(_DECAY_OF_A_RUN / (config.learning_rate * steps), _MOST_DECAY)
    return dataclasses.replace(config, weight_decay=max(float(f"{decay:.2g}"), config.weight_decay))


def _optimizer_defaults(options: Config, rows: int, *, fine_tuning: bool) -> dict[str, Any]:
    batch_size = 64 if rows >= _LARGE_SET else 32
    if options.epsilon:  # Noise is added once a step, so large batches pay.
        batch_size = min(2 ** (rows // 8).bit_length(), 512)
    batch_size = options.batch_size or min(batch_size, rows)
    low, high = (1e-2, 3e-2) if options.optimizer == "muon" else (1e-3, 3e-3)
    long = options.epochs * (rows // batch_size) > _SHORT_RUN_STEPS
    # The bases' entries are small, so Adam's steps on them move the kernels far.
    gentle = fine_tuning and (long or (options.method, options.optimizer) == ("simultaneous", "adamw"))
    rate, decay = (0.05, 5e-4) if options.optimizer == "sgd" else (low if gentle else high, 0.01)
    return OptimizerOptions.usual_values() | {"batch_size": batch_size, "learning_rate": rate, "weight_decay": decay}


def _preset(config: Config, dataset: Dataset, *, has_ranks: bool) -> dict[str, Any]:
    options = dict(PRESETS.get(config.preset or "", {}))
    if config.rank is not None or config.tolerance is not None or has_ranks:
        options.pop("compression", None)
    if config.keep == "best":
        options.pop("monitor_examples", None)
    shown = readable(dataset, config)
    if config.preset == "compress":
        options["eps"] = default_radii(shown, config.norm)[1]
        if config.eps and config.eps[0] > options["eps"]:  # Plain FGSM overfits at larger radii.
            options["adversarial"] = _objective_for(config.eps[0], config.norm, shown)
    elif config.preset == "robust":
        colour = is_colour(dataset)
        options["eps"] = _BENCHMARK_RADII[config.norm] if colour else default_radii(shown, config.norm)[2]
        options["adversarial"] = _objective_for(config.eps[0] if config.eps else options["eps"], config.norm, shown)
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

"""Turns the options of adversarial training into an objective."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from robustlr import objectives, regularizers
from robustlr.attacks import LOSSES, Bounds, oversized_radius
from robustlr.data import Dataset
from robustlr.objectives import DEFAULT_SHARE, METHODS, PENALTIES, Method, is_adaptive
from robustlr.training._presets import ELLE_PAPER

IMAGENET_PENALTY = "elle-a-imagenet"
STEPS = {"pgd": 10, "trades": 10, "free": 8}
WEIGHTS = {"trades": 6.0, "fast-trades": 6.0, "gat": 10.0, "nuat": 4.5}

_NUAT_RISE = 0.9  # The share of a run over which its weight rises.
_IMAGENET_WINDOW, _IMAGENET_WARMUP = 500, 2500
# The authors' weights, each from a radius in grey levels on. CURE's are for per-example gradients, not the mean's.
_PAPER_WEIGHTS: dict[str, dict[int, float]] = {
    "elle": {2: 1000, 10: 5000, 22: 10_000},
    "elle-a": {2: 4000},
    IMAGENET_PENALTY: {2: 20_000},
    "gradalign": {2: 0.036, 4: 0.063, 6: 0.112, 8: 0.2, 10: 0.356, 12: 0.632, 14: 1.124, 16: 2.0},
    "cure": {8: 1000 / 128**2, 16: 50_000 / 128**2},
}


def defaults(config: Any, dataset: Dataset) -> dict[str, Any]:
    """The choices that `--adversarial` leaves open, after checking the others against the data."""
    if problem := oversized_radius(dataset.input_shape, config.norm, config.eps[0], dataset.bounds):
        raise ValueError(f"--eps {problem}")
    can_choose = len(dataset.validation) > 0 and config.monitor_examples != 0
    if config.keep == "best" and not can_choose:
        raise ValueError("--keep best chooses by validation APGD, so --validation and --monitor-examples cannot be 0.")
    paper, half_batch = config.preset == ELLE_PAPER, config.adversarial == "half-batch"
    for_robustness = config.adversarial not in ("clean", "half-batch")
    chosen: dict[str, Any] = {
        "adversarial_steps": STEPS.get(config.adversarial),
        "adversarial_weight": WEIGHTS.get(config.adversarial),
        "adversarial_mode": "inference" if config.adversarial in WEIGHTS or half_batch else "training",
        "eps_warmup": 0.0 if paper or half_batch else 0.25,
        "monitor_examples": 512,
        "keep": "best" if can_choose and for_robustness else "last",
    }
    if config.penalty is None:
        return chosen
    if config.penalty_weight is None and config.penalty_share is None:
        chosen |= {"penalty_weight": _paper_weight(config)} if paper else {"penalty_share": DEFAULT_SHARE}
    # Relative to a penalty that is still tiny, as it is at a small radius, the weight is huge and stalls learning.
    warmup = 0.5 if "penalty_share" in chosen or config.penalty_share is not None else 0.0
    if config.penalty == IMAGENET_PENALTY:
        warmup = min(_IMAGENET_WARMUP / (config.epochs * (len(dataset.train) // config.batch_size)), 0.5)
    return chosen | {"penalty_warmup": warmup}


def make_objective(config: Any, steps: int, bounds: Bounds, loss: Any = None) -> objectives.Objective:
    (eps,), rising = config.eps, int(config.eps_warmup * steps)
    return objectives.Objective(
        _method(config, steps),
        eps=optax.linear_schedule(eps / rising, eps, rising - 1) if rising > 1 else eps,
        norm=config.norm,
        bounds=bounds,
        loss=functools.partial(bounded_loss, exponent=config.loss_exponent) if config.loss_exponent else loss,
        **(_penalty(config, steps, bounds) if config.penalty else {}),
    )


def bounded_loss(logits: jax.Array, y: jax.Array, *, exponent: float) -> jax.Array:
    """The generalised cross-entropy (Zhang and Sabuncu, 2018). Its gradient is the plain one's, times p^exponent."""
    return -jnp.expm1(-exponent * LOSSES["cross-entropy"](logits, y)) / exponent


def _method(config: Any, steps: int) -> Method:
    method: Any = METHODS[config.adversarial]
    weight = config.adversarial_weight
    if isinstance(method, objectives.NuAT):
        weight = optax.linear_schedule(0.0, weight, max(int(_NUAT_RISE * steps), 1))
    given = {"steps": config.adversarial_steps, "beta": weight, "weight": weight}
    options = {name: value for name, value in given.items() if value is not None and hasattr(method, name)}
    return dataclasses.replace(method, **options) if options else method


def _penalty(config: Any, steps: int, bounds: Bounds) -> dict[str, Any]:
    relative = config.penalty_weight is None
    rule: Any = regularizers.adaptive_weight if is_adaptive(config.penalty) else regularizers.steady_weight
    function = PENALTIES.get(config.penalty)
    if config.penalty == IMAGENET_PENALTY:
        function = functools.partial(regularizers.elle, huber=True, bounds=bounds)
        rule = functools.partial(rule, window=_IMAGENET_WINDOW, immediate=True)
    size = config.penalty_share if relative else config.penalty_weight
    weight = rule(size, relative=relative, warmup=int(config.penalty_warmup * steps))
    return {"penalty": function, "weight": weight, "stride": config.penalty_stride or 1}


def _paper_weight(config: Any) -> float:
    penalty, (eps,) = config.penalty, config.eps
    if penalty not in _PAPER_WEIGHTS:
        raise ValueError(f"--preset {ELLE_PAPER} has no weight for --penalty {penalty}. Give --penalty-weight.")
    levels, weights = zip(*_PAPER_WEIGHTS[penalty].items(), strict=True)
    return float(weights[max(int(np.searchsorted(levels, round(255 * eps), "right")) - 1, 0)])

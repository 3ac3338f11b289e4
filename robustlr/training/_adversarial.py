"""Turns the options of adversarial training into an objective."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

from robustlr import objectives, regularizers
from robustlr.attacks import Bounds, Loss, oversized_radius
from robustlr.data import Dataset
from robustlr.objectives import DEFAULT_SHARE, METHODS, PENALTIES, Method, is_adaptive
from robustlr.options import ATTACK_STEPS, ELLE_PAPER, IMAGENET_PENALTY, TERM_WEIGHTS, AdversarialOptions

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


def defaults(options: AdversarialOptions, dataset: Dataset, steps: int, *, paper: bool) -> dict[str, Any]:
    """The choices that `--adversarial` leaves open, after checking the others against the data."""
    if problem := oversized_radius(dataset.input_shape, options.norm, options.eps[0], dataset.bounds):
        raise ValueError(f"--eps {problem}")
    can_choose = len(dataset.validation) > 0 and options.monitor_examples != 0
    if options.keep == "best" and not can_choose:
        raise ValueError("--keep best chooses by validation APGD, so --validation and --monitor-examples cannot be 0.")
    objective = str(options.adversarial)
    half_batch = objective == "half-batch"
    for_robustness = options.adversarial not in ("clean", "half-batch")
    chosen = AdversarialOptions.usual_values() | {
        "adversarial_steps": ATTACK_STEPS.get(objective),
        "adversarial_weight": TERM_WEIGHTS.get(objective),
        "adversarial_mode": "inference" if options.adversarial in TERM_WEIGHTS or half_batch else "training",
        "keep": "best" if can_choose and for_robustness else "last",
    }
    if paper or half_batch:
        chosen["eps_warmup"] = 0.0
    if options.penalty is None:
        return chosen
    if options.penalty_weight is None and options.penalty_share is None:
        chosen |= {"penalty_weight": _paper_weight(options)} if paper else {"penalty_share": DEFAULT_SHARE}
    # Relative to a penalty that is still tiny, as it is at a small radius, the weight is huge and stalls learning.
    warmup = 0.5 if "penalty_share" in chosen or options.penalty_share is not None else 0.0
    if options.penalty == IMAGENET_PENALTY:
        warmup = min(_IMAGENET_WARMUP / steps, 0.5)
    return chosen | {"penalty_warmup": warmup}


def make_objective(options: AdversarialOptions, steps: int, bounds: Bounds, loss: Loss) -> objectives.Objective:
    (eps,), rising = options.eps, int(options.eps_warmup * steps)
    return objectives.Objective(
        _method(options, steps),
        eps=optax.linear_schedule(eps / rising, eps, rising - 1) if rising > 1 else eps,
        norm=options.norm,
        bounds=bounds,
        loss=bounded(loss, options.loss_exponent) if options.loss_exponent else loss,
        **(_penalty(options, steps, bounds) if options.penalty else {}),
    )


def bounded(loss: Loss, exponent: float) -> Loss:
    """An example's gradient is multiplied by exp(-exponent loss).

    Of the cross-entropy, that makes the generalised one (Zhang and Sabuncu, 2018).
    """
    return lambda logits, y: -jnp.expm1(-exponent * loss(logits, y)) / exponent


def _method(options: AdversarialOptions, steps: int) -> Method:
    method: Any = METHODS[str(options.adversarial)]
    weight: Any = options.adversarial_weight
    if isinstance(method, objectives.NuAT):
        weight = optax.linear_schedule(0.0, weight, max(int(_NUAT_RISE * steps), 1))
    given = {"steps": options.adversarial_steps, "beta": weight, "weight": weight}
    changes = {name: value for name, value in given.items() if value is not None and hasattr(method, name)}
    return dataclasses.replace(method, **changes) if changes else method


def _penalty(options: AdversarialOptions, steps: int, bounds: Bounds) -> dict[str, Any]:
    name, relative = str(options.penalty), options.penalty_weight is None
    rule: Any = regularizers.adaptive_weight if is_adaptive(name) else regularizers.steady_weight
    function = PENALTIES.get(name)
    if options.penalty == IMAGENET_PENALTY:
        function = functools.partial(regularizers.elle, huber=True, bounds=bounds)
        rule = functools.partial(rule, window=_IMAGENET_WINDOW, immediate=True)
    size = options.penalty_share if relative else options.penalty_weight
    weight = rule(size, relative=relative, warmup=int(options.penalty_warmup * steps))
    return {"penalty": function, "weight": weight, "stride": options.penalty_stride or 1}


def _paper_weight(options: AdversarialOptions) -> float:
    penalty, (eps,) = options.penalty, options.eps
    if penalty not in _PAPER_WEIGHTS:
        raise ValueError(f"--preset {ELLE_PAPER} has no weight for --penalty {penalty}. Give --penalty-weight.")
    levels, weights = zip(*_PAPER_WEIGHTS[penalty].items(), strict=True)
    return float(weights[max(int(np.searchsorted(levels, round(255 * eps), "right")) - 1, 0)])

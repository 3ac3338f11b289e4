"""The optimizer that the options name, before any low-rank wrapping."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import optax

from robustlr._tree import PyTree, path_name
from robustlr.training import _second_order

FIRST_ORDER = "adamw", "muon", "sgd"

_MOMENTUM, _MOMENTUM_AT_PEAK = 0.9, 0.8
_ADAM_BESIDE_MUON = 1 / 3  # Its share of the rate.


def inner_optimizer(
    config: Any,
    steps: int,
    sgd: Callable[[optax.Schedule], optax.GradientTransformation] | None = None,
    *,
    hidden: Collection[str] = (),
) -> optax.GradientTransformation:
    """`sgd` makes a transform to take the place of Optax's. `hidden` are the paths of the kernels for Muon."""
    rate = learning_rate(config, steps)
    if config.optimizer in _second_order.DEFAULTS:
        rule = _second_order.make_optimizer(config, rate)
    elif config.optimizer == "adamw":
        rule = optax.adamw(rate, weight_decay=config.weight_decay, mask=_is_kernel)
    elif config.optimizer == "muon":
        rule = _muon(config, rate, hidden)
    else:
        descent = sgd(rate) if sgd else _sgd(config, rate)
        rule = optax.chain(optax.add_decayed_weights(config.weight_decay, _is_kernel), descent)
    return optax.chain(optax.clip_by_global_norm(config.clip), rule) if config.clip and not config.epsilon else rule


def learning_rate(config: Any, steps: int) -> optax.Schedule:
    peak, warmup = config.learning_rate, int(config.warmup * steps)
    if config.schedule == "cyclic":
        rest = optax.linear_schedule(peak, 0.0, steps - warmup)
    elif config.schedule == "steps":
        rest = optax.piecewise_constant_schedule(peak, {max(steps * n // 4 - warmup, n): 0.1 for n in (2, 3)})
    else:
        rest = optax.cosine_decay_schedule(peak, steps - warmup, alpha=float(config.schedule == "constant"))
    return optax.join_schedules([optax.linear_schedule(peak / (warmup + 1), peak, warmup), rest], [warmup])


def _muon(config: Any, rate: optax.Schedule, hidden: Collection[str]) -> optax.GradientTransformation:
    """A kernel, or each of its factors, is a matrix from its last axis to the rest. All else gets Adam."""

    def axes(path: jax.tree_util.KeyPath, leaf: jax.Array) -> Any:
        name = path_name(path)
        if leaf.ndim < 2 or not (name in hidden or name.rpartition("/")[0] in hidden):
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(leaf.ndim - 1)), -1)

    return optax.contrib.muon(
        rate,
        beta=_MOMENTUM,
        weight_decay=config.weight_decay,
        adam_learning_rate=lambda count: _ADAM_BESIDE_MUON * rate(count),
        muon_weight_dimension_numbers=functools.partial(jax.tree.map_with_path, axes),
    )


def _sgd(config: Any, rate: optax.Schedule) -> optax.GradientTransformation:
    if config.schedule != "cyclic":
        return optax.sgd(rate, _MOMENTUM)

    def momentum(count: Any) -> Any:
        return _MOMENTUM + (_MOMENTUM_AT_PEAK - _MOMENTUM) * rate(count) / config.learning_rate

    return optax.inject_hyperparams(optax.sgd)(rate, momentum)


def _is_kernel(params: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)

"""The optimizer that the options name, before any low-rank wrapping."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import optax

from robustlr._tree import PyTree, layer_axes, layer_paths, path_name
from robustlr.options import SECOND_ORDER, OptimizerOptions
from robustlr.training import _second_order

_MOMENTUM, _MOMENTUM_AT_PEAK = 0.9, 0.8
_ADAM_BESIDE_MUON = 1 / 3  # Its share of the rate.


def inner_optimizer(
    options: OptimizerOptions,
    steps: int,
    sgd: Callable[[optax.Schedule], optax.GradientTransformation] | None = None,
    *,
    hidden: Collection[str] = (),
    private: bool = False,
) -> optax.GradientTransformation:
    """`sgd` makes a transform to take the place of Optax's. `hidden` are the paths of the kernels for Muon.

    A `private` gradient is clipped example by example, and not again here.
    """
    rate = learning_rate(options, steps)
    if options.optimizer in SECOND_ORDER:
        rule = _second_order.make_optimizer(options, rate)
    elif options.optimizer == "adamw":
        rule = optax.adamw(rate, weight_decay=options.weight_decay, mask=_is_kernel)
    elif options.optimizer == "muon":
        rule = _muon(options, rate, hidden)
    else:
        descent = sgd(rate) if sgd else _sgd(options, rate)
        rule = optax.chain(optax.add_decayed_weights(options.weight_decay, _is_kernel), descent)
    return optax.chain(optax.clip_by_global_norm(options.clip), rule) if options.clip and not private else rule


def learning_rate(options: OptimizerOptions, steps: int) -> optax.Schedule:
    peak, warmup = options.learning_rate, int(options.warmup * steps)
    if options.schedule == "cyclic":
        rest = optax.linear_schedule(peak, 0.0, steps - warmup)
    elif options.schedule == "steps":
        rest = optax.piecewise_constant_schedule(peak, {max(steps * n // 4 - warmup, n): 0.1 for n in (2, 3)})
    else:
        rest = optax.cosine_decay_schedule(peak, steps - warmup, alpha=float(options.schedule == "constant"))
    return optax.join_schedules([optax.linear_schedule(peak / (warmup + 1), peak, warmup), rest], [warmup])


def _muon(options: OptimizerOptions, rate: optax.Schedule, hidden: Collection[str]) -> optax.GradientTransformation:
    """A kernel, or each of its factors, is a matrix from its last axis to the rest. All else gets Adam."""

    def axes(path: jax.tree_util.KeyPath, leaf: jax.Array) -> Any:
        name = layer_paths(path_name(path), leaf)[0]
        if leaf.ndim < 2 or not (name in hidden or name.rpartition("/")[0] in hidden):
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(layer_axes(path_name(path)), leaf.ndim - 1)), -1)

    return optax.contrib.muon(
        rate,
        beta=_MOMENTUM,
        weight_decay=options.weight_decay,
        adam_learning_rate=lambda count: _ADAM_BESIDE_MUON * rate(count),
        muon_weight_dimension_numbers=functools.partial(jax.tree.map_with_path, axes),
    )


def _sgd(options: OptimizerOptions, rate: optax.Schedule) -> optax.GradientTransformation:
    if options.schedule != "cyclic":
        return optax.sgd(rate, _MOMENTUM)

    def momentum(count: Any) -> Any:
        return _MOMENTUM + (_MOMENTUM_AT_PEAK - _MOMENTUM) * rate(count) / options.learning_rate

    return optax.inject_hyperparams(optax.sgd)(rate, momentum)


def _is_kernel(params: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)

"""Rules for a penalty's weight, as pure functions of a state that the caller carries."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from robustlr._checks import Scalar, check_integer, check_number

_LEAST_HISTORY = 3
_MEMORY = 0.99  # The decay of the running means that a relative steady weight uses.
_NEGLIGIBLE = 1e-12  # A penalty below this share of the loss is rounding, and is not scaled up further.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ControllerState:
    """What a controller remembers. It is a pytree of arrays, to be checkpointed with the optimizer's state.

    Attributes:
        weight: The latest weight.
        count: How many finite values it has seen.
    """

    weight: jax.Array
    count: jax.Array
    _statistics: jax.Array


class Controller(NamedTuple):
    """`init()` gives a state, and `update(state, value, loss)` this step's weight and the next state.

    `value` is the unweighted penalty and `loss` what it is added to, both averaged over all devices. Only a relative
    controller needs `loss`. No gradient flows through either, and a non-finite one leaves the state as it is.
    """

    init: Callable[[], ControllerState]
    update: Callable[..., tuple[jax.Array, ControllerState]]


def steady_weight(weight: Scalar, *, relative: bool = False, warmup: int = 0) -> Controller:
    """A weight that is always on, as in plain ELLE.

    Args:
        weight: The weight.
        relative: Whether `weight` is instead the size of the weighted penalty as a share of the loss, both
            averaged over the last hundred or so steps.
        warmup: The steps over which it rises from 0.

    Examples:
        >>> controller = robustlr.regularizers.steady_weight(0.01, relative=True)
        >>> weight, state = controller.update(controller.init(), value=0.5, loss=2.0)
        >>> round(float(weight), 3)  # 0.04 times the penalty is 1% of the loss.
        0.04
    """
    check_number("weight", weight)
    check_integer("warmup", warmup, low=0)

    def advance(state: ControllerState, value: jax.Array, loss: jax.Array) -> tuple[jax.Array, jax.Array]:
        means = optax.incremental_update(jnp.stack([loss, value]), state._statistics, 1 - _MEMORY)
        return weight * _ramp(state.count, warmup) * (_ratio(*means) if relative else 1), means

    return _controller(advance, 2, relative=relative, immediate=True)


def adaptive_weight(
    peak: Scalar,
    *,
    relative: bool = False,
    warmup: int = 0,
    sensitivity: Scalar = 2.0,
    decay: Scalar = 0.99,
    window: int | None = None,
    immediate: bool = False,
) -> Controller:
    """ELLE-A's rule, for any penalty: the weight starts at 0, jumps to `peak` when the penalty spikes, and then decays.

    A spike is a value above the mean of the earlier ones by `sensitivity` standard deviations, once there are three.

    Args:
        peak: The weight after a spike.
        relative: Whether `peak` is instead the size of the weighted penalty, at that mean, as a share of the loss.
        warmup: The steps over which `peak` rises from 0. The weight does not decay meanwhile.
        sensitivity: How many standard deviations make a spike.
        decay: The weight's factor on each step without a spike.
        window: How many of the latest values to compare with. By default all, in constant memory.
        immediate: Whether a spike acts on its own step, and not from the next. The authors' ImageNet runs have
            this, a window of 500 and a warm-up of 2,500.

    Examples:
        >>> controller = robustlr.regularizers.adaptive_weight(8.0, decay=0.5)
        >>> state, weights = controller.init(), []
        >>> for value in (1.0, 1.0, 1.0, 9.0, 1.0, 1.0):
        ...     weight, state = controller.update(state, value)
        ...     weights.append(float(weight))
        >>> weights
        [0.0, 0.0, 0.0, 0.0, 8.0, 4.0]

    References:
        Abad Rocamora, Liu, Chrysos, Olmos and Cevher, "Efficient local linearity regularization to overcome
        catastrophic overfitting", ICLR 2024. We follow the authors' code. The option `relative` is ours.
    """
    check_number("peak", peak)
    check_integer("warmup", warmup, low=0)
    check_number("sensitivity", sensitivity)
    check_number("decay", decay, below=1)
    if window is not None:
        check_integer("window", window, low=_LEAST_HISTORY)
    summarize = _all_so_far if window is None else _latest

    def advance(state: ControllerState, value: jax.Array, loss: jax.Array) -> tuple[jax.Array, jax.Array]:
        mean, variance, statistics = summarize(state._statistics, state.count, value)
        spike = (state.count >= _LEAST_HISTORY) & (value > mean + sensitivity * jnp.sqrt(variance))
        raised = peak * _ramp(state.count, warmup) * (_ratio(loss, mean) if relative else 1)
        return jnp.where(spike, raised, jnp.where(state.count < warmup, 1, decay) * state.weight), statistics

    return _controller(advance, window or 2, relative=relative, immediate=immediate)


def _controller(
    advance: Callable[..., tuple[jax.Array, jax.Array]], size: int, *, relative: bool, immediate: bool
) -> Controller:
    """`advance(state, value, loss)` gives the next weight and `size` statistics."""

    def init() -> ControllerState:
        return ControllerState(jnp.zeros((), jnp.float32), jnp.zeros((), jnp.int32), jnp.zeros(size, jnp.float32))

    def update(state: ControllerState, value: Scalar, loss: Scalar | None = None) -> tuple[jax.Array, ControllerState]:
        if relative and loss is None:
            raise ValueError("A relative weight needs the loss: call update(state, value, loss).")
        if jnp.ndim(value) or (loss is not None and jnp.ndim(loss)):
            raise ValueError("value and loss must be scalars. Take their means over the batch.")
        pair = jax.lax.stop_gradient(jnp.array([value, 0 if loss is None else loss], jnp.float32))
        weight, statistics = advance(state, *pair)
        advanced = ControllerState(jnp.asarray(weight, jnp.float32), optax.safe_increment(state.count), statistics)
        after = optax.tree.where(jnp.isfinite(pair).all() & jnp.isfinite(statistics).all(), advanced, state)
        return (after if immediate else state).weight, after

    return Controller(init, update)


def _all_so_far(statistics: jax.Array, count: jax.Array, value: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The mean and variance of the earlier values, and the statistics with `value` in them (Welford's update)."""
    mean, squares = statistics
    moved = mean + (value - mean) / (count + 1)
    return mean, squares / jnp.maximum(count, 1), jnp.stack([moved, squares + (value - mean) * (value - moved)])


def _latest(values: jax.Array, count: jax.Array, value: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Like `_all_so_far`, for the latest values only, which are kept in a ring buffer."""
    filled = jnp.arange(len(values)) < jnp.maximum(count, 1)
    return values.mean(where=filled), values.var(where=filled), values.at[count % len(values)].set(value)


def _ramp(count: jax.Array, steps: int) -> jax.Array:
    return jnp.minimum(count / steps, 1) if steps else jnp.ones(())


def _ratio(loss: jax.Array, value: jax.Array) -> jax.Array:
    return jnp.where(loss == 0, 0, jnp.abs(loss) / jnp.maximum(value, _NEGLIGIBLE * jnp.abs(loss)))

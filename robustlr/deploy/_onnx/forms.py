"""Other forms of the operations that jax2onnx cannot lower for any batch size. None leaves an operation as it is."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax


class _Axis(NamedTuple):
    """How a window moves along one axis."""

    stride: int
    padding: tuple[int, int]
    input_dilation: int
    window_dilation: int


def _convolution(x: jax.Array, kernel: jax.Array, *, dimension_numbers: Any, **params: Any) -> jax.Array | None:
    """jax2onnx knows two layouts, of one or two spatial axes."""
    if params["batch_group_count"] > 1:
        return None
    steps = (params[name] for name in ("window_strides", "padding", "lhs_dilation", "rhs_dilation"))
    inputs, weights, outputs = dimension_numbers
    x = _transposed(x, (inputs[0], *inputs[2:], inputs[1]))
    kernel = _transposed(kernel, (*weights[2:], weights[1], weights[0]))
    y = _convolved(x, kernel, list(map(_Axis, *steps)), params["feature_group_count"])
    y = _transposed(y, np.argsort((outputs[0], *outputs[2:], outputs[1])).tolist())
    wanted = params["preferred_element_type"]
    return y if wanted in (None, y.dtype) else lax.convert_element_type(y, wanted)


def _convolved(x: jax.Array, kernel: jax.Array, axes: list[_Axis], groups: int) -> jax.Array:
    """Channels last. With three spatial axes or more, it sums a convolution of fewer for each slice of the kernel."""
    if len(axes) > 2:
        terms = []
        for index, tap in enumerate(_taps(x, 1, kernel.shape[0], axes[0], 0.0)):
            planes, weights = tap.reshape(-1, *tap.shape[2:]), lax.index_in_dim(kernel, index, keepdims=False)
            terms.append(_convolved(planes, weights, axes[1:], groups))
        y = functools.reduce(lax.add, terms)
        return y.reshape(-1, tap.shape[1], *y.shape[1:])
    strided, transposed = any(axis.stride > 1 for axis in axes), any(axis.input_dilation > 1 for axis in axes)
    if (strided and transposed) or min(min(axis.padding) for axis in axes) < 0:  # ONNX has neither.
        for index, axis in enumerate(axes, 1):
            x = _padded(x, index, 0.0, *axis.padding, axis.input_dilation - 1)
        axes = [axis._replace(padding=(0, 0), input_dilation=1) for axis in axes]
    layout = ("NWC", "WIO", "NWC") if len(axes) == 1 else ("NHWC", "HWIO", "NHWC")
    strides, padding, input_dilation, window_dilation = zip(*axes, strict=True)
    return lax.conv_general_dilated(x, kernel, strides, padding, input_dilation, window_dilation, layout, groups)


def _taps(x: jax.Array, index: int, window: int, axis: _Axis, fill: float) -> list[jax.Array]:
    """For each place in a window along an axis, what lies there as the window moves."""
    x = _padded(x, index, fill, *axis.padding, axis.input_dilation - 1)
    span = x.shape[index] - (window - 1) * axis.window_dilation
    starts = range(0, window * axis.window_dilation, axis.window_dilation)
    return [lax.slice_in_dim(x, start, start + span, axis.stride, index) for start in starts]


def _pool(layer: str, x: jax.Array, *, window_dimensions: Any, **params: Any) -> jax.Array:
    """Over the two axes before the channels it is Flax's layer, which becomes one operation. Else, axis by axis."""
    steps = (params[name] for name in ("window_strides", "padding", "base_dilation", "window_dilation"))
    axes, still = list(map(_Axis, *steps)), (1, _Axis(1, (0, 0), 1, 1))
    sides, fill = list(zip(window_dimensions, axes, strict=True)), -np.inf if layer == "max_pool" else 0.0
    dilated = any(axis.input_dilation > 1 or axis.window_dilation > 1 for axis in axes)
    if x.ndim < 4 or {*sides[:-3], sides[-1]} != {still} or dilated:
        for index, (window, axis) in enumerate(sides):
            if (window, axis) != still:
                x = functools.reduce(lax.max if layer == "max_pool" else lax.add, _taps(x, index, window, axis, fill))
        return x
    window, images = tuple(window_dimensions[-3:-1]), x if x.ndim == 4 else x.reshape(-1, *x.shape[-3:])
    for index, axis in enumerate(axes[-3:-1], 1):
        images = _padded(images, index, fill, *axis.padding, 0)
    y = getattr(nnx, layer)(images, window_shape=window, strides=(axes[-3].stride, axes[-2].stride), padding="VALID")
    y = y if layer == "max_pool" else y * (window[0] * window[1])
    return y if x.ndim == 4 else y.reshape(*x.shape[:-3], *y.shape[1:])


def _pad(x: jax.Array, value: Any, *, padding_config: Any) -> jax.Array:
    for index, sides in enumerate(padding_config):
        x = _padded(x, index, value, *sides)
    return x


def _padded(x: jax.Array, index: int, value: Any, low: int, high: int, between: int) -> jax.Array:
    """`lax.pad` along one axis."""
    if between:
        length, apart = x.shape[index], lax.expand_dims(x, [index + 1])
        apart = _padded(apart, index + 1, value, 0, between, 0)
        x = apart.reshape(*x.shape[:index], length * (between + 1), *x.shape[index + 1 :])
        high -= between
    if low > 0 or high > 0:
        edge = jnp.zeros_like(lax.slice_in_dim(x, 0, 1, axis=index)) + value
        x = lax.concatenate([edge] * low + [x] + [edge] * high, index)
    if low < 0 or high < 0:
        x = lax.slice_in_dim(x, max(-low, 0), x.shape[index] + min(high, 0), axis=index)
    return x


def _transposed(x: jax.Array, order: Sequence[int]) -> jax.Array:
    return x if list(order) == sorted(order) else lax.transpose(x, order)


FORMS: dict[str, Callable[..., Any]] = {
    "conv_general_dilated": _convolution,
    "reduce_window_max": functools.partial(_pool, "max_pool"),
    "reduce_window_sum": functools.partial(_pool, "avg_pool"),
    "pad": _pad,
}

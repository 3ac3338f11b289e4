"""Channels-last convolution, written as a matrix product where XLA's CPU convolution is slow.

On CPU, XLA's kernel gradients cost up to three times a matrix product of the same size, windows larger than
the image up to a hundred times, and gradients inside a loop miss its fast path altogether. Accelerators
always keep `lax.conv_general_dilated`.
"""

import dataclasses
import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from robustlr.weights._layout import Shape
from robustlr.weights._winograd import winograd

CHOICES = ("auto", "native", "patches")
CHOICE_NAME = "robustlr_convolution"
_MOST_SLICES = 32  # A limit on compile time: each position of the window along each axis adds one slice.
_MOST_PATCH_ENTRIES = 2**27  # 512 MB in float32.
_WINOGRAD_CHANNELS, _WINOGRAD_OUTPUTS = 128, 512


@dataclasses.dataclass(frozen=True)
class Geometry:
    window: Shape
    strides: Shape
    padding: tuple[tuple[int, int], ...]
    input_dilation: Shape
    window_dilation: Shape
    groups: int = 1

    def output_length(self, axis: int, length: int) -> int:
        padded = (length - 1) * self.input_dilation[axis] + 1 + sum(self.padding[axis])
        reach = (self.window[axis] - 1) * self.window_dilation[axis] + 1
        return max((padded - reach) // self.strides[axis] + 1, 0)


def convolve(x: jax.Array, kernel: jax.Array, geometry: Geometry, choice: str, **options: Any) -> jax.Array:
    """Convolves `x` `[batch, *space, n_in]` with `kernel` `[*window, n_in, n_out]`.

    `choice` is one of `CHOICES`; `options` are XLA's `precision` and `preferred_element_type`.
    """
    if choice == "native" or not _patches_pay(x, kernel, geometry, always=choice == "patches"):
        return _native(x, kernel, geometry, **options)
    return robustlr_convolution(x, kernel, geometry, **options)


@functools.partial(jax.jit, static_argnames=("geometry", "precision", "preferred_element_type"))
def robustlr_convolution(
    x: jax.Array, kernel: jax.Array, geometry: Geometry, precision: Any, preferred_element_type: Any
) -> jax.Array:
    """Uses patches on a CPU and XLA's convolution elsewhere. An outer rewrite finds it by name, to choose again."""
    options = {"geometry": geometry, "precision": precision, "preferred_element_type": preferred_element_type}
    choose = functools.partial(
        lax.platform_dependent,
        cpu=functools.partial(_by_patches, **options),
        default=functools.partial(_native, **options),
    )
    # Without rematerialisation, every platform would carry the CPU branch's patches as residuals.
    return jax.checkpoint(choose, prevent_cse=False)(x, kernel)


def matmul(x: jax.Array, matrix: jax.Array, **options: Any) -> jax.Array:
    """`x @ matrix` with the leading axes merged, which keeps XLA from transposing whole activations."""
    if _is_sharded(x, slice(1, -1)):  # Those axes cannot be merged.
        return jnp.matmul(x, matrix, **options)
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return jnp.matmul(rows, matrix, **options).reshape(*x.shape[:-1], matrix.shape[-1])


def patches(x: jax.Array, geometry: Geometry, first_axis: int = 0) -> jax.Array:
    """Each output position's inputs, in the order of a flattened kernel: `[batch, *space, taps * n_in]`.

    Axes are unfolded one by one, from the last to `first_axis`.
    """
    for axis in reversed(range(first_axis, len(geometry.window))):
        length = geometry.output_length(axis, x.shape[axis + 1])
        x = _pad_axis(x, axis, *geometry.padding[axis], geometry.input_dilation[axis] - 1)
        stride, dilation = geometry.strides[axis], geometry.window_dilation[axis]
        starts = range(0, geometry.window[axis] * dilation, dilation)
        taps = [lax.slice_in_dim(x, s, s + (length - 1) * stride + 1, stride, axis + 1) for s in starts]
        x = jnp.concatenate(taps, axis=-1)
    return x


def _patches_pay(x: jax.Array, kernel: jax.Array, geometry: Geometry, *, always: bool) -> bool:
    if not all(isinstance(n, int) for n in x.shape):  # Symbolic shapes, under `jax.export`.
        return False
    positions = math.prod(geometry.output_length(axis, n) for axis, n in enumerate(x.shape[1:-1]))
    if geometry.groups > 1 or not geometry.window or not positions * x.size:
        return False
    taps = math.prod(geometry.window[1:] if _sums_rows(kernel, geometry) else geometry.window)
    entries = len(x) * positions * taps * x.shape[-1]
    return always or (sum(geometry.window) <= _MOST_SLICES and entries <= _MOST_PATCH_ENTRIES)


def _sums_rows(kernel: jax.Array, geometry: Geometry) -> bool:
    """Whether to shift the outputs, not the inputs, along the first axis: it moves less memory."""
    plain = geometry.strides[0] == geometry.input_dilation[0] == 1
    return plain and geometry.window[0] > 1 and math.prod(kernel.shape[1:-1]) >= kernel.shape[-1]


def _by_patches(x: jax.Array, kernel: jax.Array, geometry: Geometry, **options: Any) -> jax.Array:
    if _winograd_pays(x, kernel, geometry):
        return winograd(x, kernel, geometry.padding, **options)
    if _folds(geometry) and not _is_sharded(x, slice(1, None)) and not _is_sharded(kernel, slice(-1)):
        x, kernel, geometry = _without_strides(x, kernel, geometry)
    n_out = kernel.shape[-1]
    if not _sums_rows(kernel, geometry):
        return matmul(patches(x, geometry), kernel.reshape(-1, n_out), **options)

    # One product gives every window row's contribution, side by side; they are then shifted and added.
    rows = geometry.window[0]
    wide = jnp.moveaxis(kernel.reshape(rows, -1, n_out), 0, 1).reshape(-1, rows * n_out)
    products = matmul(patches(x, geometry, first_axis=1), wide, **options)
    growth = geometry.output_length(0, x.shape[1]) - x.shape[1]
    shifted = []
    for row, product in enumerate(jnp.split(products, rows, axis=-1)):
        shift = geometry.padding[0][0] - row * geometry.window_dilation[0]
        shifted.append(_pad_axis(product, 0, shift, growth - shift))
    return functools.reduce(jnp.add, shifted)


def _winograd_pays(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> bool:
    """Whether to use Winograd's method. It pays for wide layers with many outputs, and needs float32 or wider."""
    plain = max(*geometry.strides, *geometry.input_dilation, *geometry.window_dilation) == 1
    if (
        not plain
        or geometry.window != (3, 3)
        or x.dtype.itemsize < 4
        or any(_is_sharded(v, slice(None)) for v in (x, kernel))
    ):
        return False
    rows, columns = (geometry.output_length(axis, length) for axis, length in enumerate(x.shape[1:3]))
    whole_tiles = min(rows, columns) >= 4 or rows % 2 == columns % 2 == 0
    return whole_tiles and min(kernel.shape[2:]) >= _WINOGRAD_CHANNELS and len(x) * rows * columns >= _WINOGRAD_OUTPUTS


def _folds(geometry: Geometry) -> bool:
    """Whether the convolution is strided, undilated, and has a window that is a multiple of its strides."""
    whole = not any(length % stride for length, stride in zip(geometry.window, geometry.strides, strict=True))
    return whole and max(geometry.strides) > 1 and max(*geometry.input_dilation, *geometry.window_dilation) == 1


def _without_strides(x: jax.Array, kernel: jax.Array, geometry: Geometry) -> tuple[jax.Array, jax.Array, Geometry]:
    """The same convolution at stride 1: each block of pixels that a stride skips becomes one pixel's channels.

    Strided slices, and the interior padding that is their gradient, cost more than the product itself.
    """
    strides, count = geometry.strides, len(geometry.strides)

    def fold(v: jax.Array, first: int) -> jax.Array:
        lead, space, rest = v.shape[:first], v.shape[first : first + count], v.shape[first + count :]
        blocks = [length // stride for length, stride in zip(space, strides, strict=True)]
        v = v.reshape(*lead, *itertools.chain(*zip(blocks, strides, strict=True)), *rest)
        v = jnp.moveaxis(v, range(first, first + 2 * count, 2), range(first, first + count))
        return v.reshape(*lead, *blocks, -1, *rest[1:])

    for axis, (low, _) in enumerate(geometry.padding):
        length = x.shape[axis + 1]
        read = (geometry.output_length(axis, length) - 1) * strides[axis] + geometry.window[axis]
        x = _pad_axis(x, axis, low, read - low - length)
    kernel, ones = fold(kernel, 0), (1,) * count
    return fold(x, 1), kernel, Geometry(kernel.shape[:count], ones, ((0, 0),) * count, ones, ones)


def _is_sharded(x: jax.Array, axes: slice) -> bool:
    spec = tuple(jax.typeof(x).sharding.spec)
    return any(axis is not None for axis in (*spec, *[None] * (x.ndim - len(spec)))[axes])


def _pad_axis(x: jax.Array, axis: int, low: int, high: int, interior: int = 0) -> jax.Array:
    padding = [(low, high, interior) if i == axis + 1 else (0, 0, 0) for i in range(x.ndim)]
    return lax.pad(x, jnp.zeros((), x.dtype), padding)


def _native(x: jax.Array, kernel: jax.Array, geometry: Geometry, **options: Any) -> jax.Array:
    last = x.ndim - 1
    activations = (0, last, *range(1, last))
    return lax.conv_general_dilated(
        x,
        kernel,
        geometry.strides,
        geometry.padding,
        geometry.input_dilation,
        geometry.window_dilation,
        lax.ConvDimensionNumbers(activations, (last, last - 1, *range(last - 1)), activations),
        feature_group_count=geometry.groups,
        **options,
    )

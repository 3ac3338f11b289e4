"""A place where a model applies a kernel, put in one standard form whatever its axes were."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from robustlr.weights._convolution import Geometry, convolve, matmul, patches
from robustlr.weights._layout import Layout, View


class Lookup(NamedTuple):
    """What a lookup gives for an index that is out of range, as `lax.gather` takes it."""

    mode: Any
    fill_value: Any


@dataclasses.dataclass(frozen=True)
class Site:
    """One matrix product, convolution or lookup. Its input is `[..., n_in]` and its output `[..., n_out]`.

    A lookup in a table is a product with one-hot rows. Its input is `[..., 1]`, the index of each row's one.

    Attributes:
        path: The parameter's name; None for a convolution whose kernel is computed or closed over.
        layout: How this use reads the parameter.
        transposed: The layout of the transposed matrix, which a tied weight is stored in.
        geometry: None for a matrix product.
        repeats: How often the enclosing scans run it.
        dtype: What the operands are cast to.
        precision, accumulator: XLA's `precision` and `preferred_element_type`.
        convolutions: How `apply` convolves; see `factored`.
        lookup: None unless it reads the rows of a table.
        in_while: Whether it is inside a `while_loop`, whose rounds count as one, and which has no reverse gradient.
        slicing: The axes along which scans or a batched product took the kernel from its parameter, in turn.
    """

    path: str | None
    layout: Layout
    transposed: Layout | None
    geometry: Geometry | None
    repeats: int
    dtype: Any
    precision: Any
    accumulator: Any
    convolutions: str = "native"
    lookup: Lookup | None = None
    in_while: bool = False
    slicing: tuple[int, ...] = ()

    def convolving(self, choice: str) -> "Site":
        """The site with this choice of convolution. In a loop "auto" takes patches, which are faster there on a CPU."""
        return dataclasses.replace(self, convolutions="patches" if choice == "auto" and self.repeats > 1 else choice)

    def exact(self, dtype: Any) -> "Site":
        """The site in this type, whatever the model computes in."""
        return dataclasses.replace(self, dtype=dtype, precision=None, accumulator=None)

    def apply(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        """The site's own operation, with a `[*window, n_in, n_out]` kernel of any channel counts."""
        if self.lookup is not None:
            axes = lax.GatherDimensionNumbers((x.ndim - 1,), collapsed_slice_dims=(0,), start_index_map=(0,))
            return lax.gather(kernel, x, axes, (1, kernel.shape[1]), **self.lookup._asdict()).astype(self.dtype)
        if self.geometry is None:
            return self.mix(x, kernel)
        kernel = kernel.astype(self.dtype).reshape(*self.geometry.window, *kernel.shape[-2:])
        return convolve(x.astype(self.dtype), kernel, self.geometry, self.convolutions, **self._options)

    def mix(self, x: jax.Array, matrix: jax.Array) -> jax.Array:
        """Multiplies the channels by a matrix, at the site's precision."""
        return matmul(x.astype(self.dtype), matrix.astype(self.dtype), **self._options)

    def patches(self, x: jax.Array) -> jax.Array:
        """The inputs that meet the flattened kernel, one row for each output position."""
        rows = x if self.geometry is None else patches(x, self.geometry)
        return rows.reshape(-1, rows.shape[-1])

    def positions(self, x: jax.Array) -> tuple[int, int]:
        """How many channel vectors go in and come out, over all repeats."""
        before = after = x.shape[:-1]
        if self.geometry is not None:
            after = (len(x), *(self.geometry.output_length(axis, n) for axis, n in enumerate(before[1:])))
        return self.repeats * math.prod(before), self.repeats * math.prod(after)

    @property
    def _options(self) -> dict[str, Any]:
        return {"precision": self.precision, "preferred_element_type": self.accumulator}


class Use(NamedTuple):
    """A site, its input in standard form, and the map from its output back to the equation's."""

    site: Site
    x: jax.Array
    restore: Callable[[jax.Array], jax.Array]


def product_use(
    eqn: JaxprEqn, x: jax.Array, view: View, contracted: Sequence[Sequence[int]], *, side: int, path: str, repeats: int
) -> Use | None:
    """Reads a `dot_general` whose operand number `side` is the kernel; None if it contracts nothing.

    `x`, `view` and the `contracted` axes are those of one product, without the equation's batch axis.
    """
    if not contracted[side]:
        return None
    inputs, x_axes = zip(*sorted(zip(contracted[side], contracted[1 - side], strict=True)), strict=True)
    outputs = [axis for axis in range(len(view.axes)) if axis not in inputs]
    layout = Layout.of(view, window=(), inputs=inputs, outputs=outputs)
    transposed = Layout.of(view, window=(), inputs=outputs, outputs=inputs)
    free = x.ndim - len(inputs)
    x = jnp.moveaxis(x, x_axes, range(free, x.ndim))

    def restore(y: jax.Array) -> jax.Array:
        y = y.reshape(*y.shape[:-1], *(view.shape[axis] for axis in outputs))
        return y if side else jnp.moveaxis(y, range(free, y.ndim), range(len(outputs)))

    site = Site(path, layout, transposed, None, repeats, *_numerics(eqn))
    return Use(site, x.reshape(*x.shape[:free], layout.n_in), restore)


def convolution_use(eqn: JaxprEqn, x: jax.Array, view: View, *, path: str | None, repeats: int) -> Use | None:
    """Reads a `conv_general_dilated`; None for the batch-grouped form that only derivatives produce."""
    p = eqn.params
    if p["batch_group_count"] > 1:
        return None
    x_spec, (outputs, inputs, *window), y_spec = p["dimension_numbers"]
    geometry = Geometry(
        window=tuple(view.shape[axis] for axis in window),
        strides=tuple(p["window_strides"]),
        padding=tuple((int(low), int(high)) for low, high in p["padding"]),
        input_dilation=tuple(p["lhs_dilation"]),
        window_dilation=tuple(p["rhs_dilation"]),
        groups=p["feature_group_count"],
    )
    layout = Layout.of(view, window=window, inputs=[inputs], outputs=[outputs])

    def channels_last(spec: tuple[int, ...]) -> list[int]:
        return [spec[0], *spec[2:], spec[1]]

    def restore(y: jax.Array) -> jax.Array:
        return y.transpose(np.argsort(channels_last(y_spec)).tolist())

    site = Site(path, layout, None, geometry, repeats, *_numerics(eqn))
    return Use(site, jnp.transpose(x, channels_last(x_spec)), restore)


def lookup_use(eqn: JaxprEqn, indices: jax.Array, view: View, *, path: str, repeats: int) -> Use | None:
    """Reads a `gather`; None unless it takes whole rows of a matrix.

    An array whose rows are themselves matrices holds experts, which have nothing to share.
    """
    p = eqn.params
    axes, sizes, lookup = p["dimension_numbers"], p["slice_sizes"], Lookup(p["mode"], p["fill_value"])
    inputs = [axis for axis, size in enumerate(view.shape) if sizes[axis] != size]
    outputs = [axis for axis in range(len(view.shape)) if axis not in inputs]
    if len(inputs) != 1 or sizes[inputs[0]] != 1 or inputs[0] not in axes.start_index_map or axes.operand_batching_dims:
        return None
    # Under `vmap`, `table[i]` has a start for the columns too, which is clamped to zero.
    clamps = len(axes.start_index_map) == 1 or lookup.mode != lax.GatherScatterMode.FILL_OR_DROP
    if not clamps or not outputs or sum(sizes[axis] > 1 for axis in outputs) > 1:
        return None

    def restore(y: jax.Array) -> jax.Array:
        y = y.reshape(*y.shape[:-1], *(n for axis, n in enumerate(sizes) if axis not in axes.collapsed_slice_dims))
        return jnp.moveaxis(y, range(indices.ndim - 1, y.ndim), axes.offset_dims)

    layout, table = Layout.of(view, window=(), inputs=inputs, outputs=outputs), eqn.invars[0].aval
    site = Site(path, layout, None, None, repeats, table.dtype, None, None, lookup=lookup)  # type: ignore[attr-defined]
    return Use(site, lax.index_in_dim(indices, axes.start_index_map.index(inputs[0]), indices.ndim - 1), restore)


def _numerics(eqn: JaxprEqn) -> tuple[Any, Any, Any]:
    avals: list[Any] = [operand.aval for operand in eqn.invars]
    dtype = jnp.promote_types(avals[0].dtype, avals[1].dtype)
    return dtype, eqn.params["precision"], eqn.params["preferred_element_type"]

"""Relates a kernel's sharding to that of its factors: U follows its inputs, V its outputs, and the core is whole."""

import math

import numpy as np
from jax.sharding import NamedSharding

from robustlr._sharding import Axes, axes_of, split
from robustlr.weights._layout import Layout


def side_axes(layout: Layout, kernel: NamedSharding) -> tuple[Axes, Axes]:
    """The mesh axes that split the kernel's inputs, and those that split its outputs."""
    axes = axes_of(kernel, len(layout.shape))
    inputs, outputs = (sum((axes[axis] for axis in side), ()) for side in _sides(layout))
    return inputs, outputs


def kernel_sharding(layout: Layout, like: NamedSharding, inputs: Axes, outputs: Axes) -> NamedSharding:
    """The inverse of `side_axes`. After `split_bases` each side has its own mesh axes and then the other's."""
    if set(inputs) & set(outputs):
        own = inputs.index(outputs[0]) if outputs[0] in inputs else len(inputs)
        inputs = inputs[:own] or (inputs if len(inputs) == len(outputs) else ())
        outputs = tuple(name for name in outputs if name not in inputs)
    axes: list[Axes] = [()] * len(layout.shape)
    for side, names in zip(_sides(layout), (inputs, outputs), strict=True):
        for name in names:
            fitting = (axis for axis in side if divides(like, (*axes[axis], name), layout.shape[axis]))
            if (axis := next(fitting, None)) is not None:
                axes[axis] += (name,)
    return split(like, *axes)


def divides(like: NamedSharding, names: Axes, length: int) -> bool:
    return length % math.prod(like.mesh.shape[name] for name in names) == 0


def _sides(layout: Layout) -> list[list[int]]:
    """The parameter's axes that run along the inputs, and those along the outputs, each from major to minor."""
    halfway = []
    for axis, length in enumerate(layout.shape):
        parts = np.unravel_index(length // 2 * math.prod(layout.shape[axis + 1 :]), layout.parts or (1,))
        place = 0
        for part in layout.order:
            place = place * layout.parts[part] + int(parts[part])
        halfway.append((place // layout.n_out % layout.n_in, place % layout.n_out))
    inputs = [axis for axis, (row, _) in enumerate(halfway) if row]
    outputs = [axis for axis, (row, column) in enumerate(halfway) if column and not row]
    return [sorted(side, key=halfway.__getitem__, reverse=True) for side in (inputs, outputs)]

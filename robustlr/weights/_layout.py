"""Which axes of a parameter are a kernel's window, inputs and outputs."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Self

import jax
import numpy as np

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    """Relates a parameter of any `shape` to its standard form `[*window, n_in, n_out]`.

    The standard form is `parameter.reshape(parts).transpose(order)`, reshaped. `parts` is as coarse as it
    can be, so two layouts are equal exactly when they arrange the entries alike. A pointwise convolution has
    an empty window, like a matrix.
    """

    shape: Shape
    parts: Shape
    order: Shape
    window: Shape
    n_in: int
    n_out: int

    @classmethod
    def standard(cls, shape: Shape) -> Self:
        """The layout of a parameter that is already `[*window, n_in, n_out]`, as Flax's kernels are."""
        *window, rows, columns = range(len(shape))
        return cls.of(View.whole(shape), window=window, inputs=[rows], outputs=[columns])

    @classmethod
    def of(cls, view: "View", *, window: Sequence[int], inputs: Sequence[int], outputs: Sequence[int]) -> Self:
        """The layout of a parameter that is used through `view`, with these roles for the view's axes."""
        runs: list[list[int]] = []
        for part in (part for axis in (*window, *inputs, *outputs) for part in view.axes[axis]):
            if runs and runs[-1][-1] + 1 == part:
                runs[-1].append(part)
            else:
                runs.append([part])
        stored = sorted(runs)
        taps = tuple(view.shape[axis] for axis in window)
        return cls(
            shape=view.source,
            parts=tuple(math.prod(view.parts[part] for part in run) for run in stored),
            order=tuple(stored.index(run) for run in runs),
            window=taps if math.prod(taps) > 1 else (),
            n_in=math.prod(view.shape[axis] for axis in inputs),
            n_out=math.prod(view.shape[axis] for axis in outputs),
        )

    def to_standard(self, parameter: jax.Array) -> jax.Array:
        return parameter.reshape(self.parts).transpose(self.order).reshape(*self.window, self.n_in, self.n_out)

    def from_standard(self, kernel: jax.Array) -> jax.Array:
        permuted = kernel.reshape([self.parts[part] for part in self.order])
        return permuted.transpose(np.argsort(self.order).tolist()).reshape(self.shape)


@dataclasses.dataclass(frozen=True)
class View:
    """A parameter of shape `source` after any number of transposes and reshapes.

    The parameter's axes are cut into `parts`, each longer than 1; every axis of the view is a run of them.
    """

    source: Shape
    parts: Shape
    axes: tuple[Shape, ...]

    @classmethod
    def whole(cls, shape: Shape) -> Self:
        index = itertools.count()
        return cls(shape, tuple(n for n in shape if n > 1), tuple((next(index),) if n > 1 else () for n in shape))

    @property
    def shape(self) -> Shape:
        return tuple(math.prod(self.parts[part] for part in axis) for axis in self.axes)

    def transpose(self, permutation: Sequence[int]) -> Self:
        return dataclasses.replace(self, axes=tuple(self.axes[axis] for axis in permutation))

    def slice(self, axis: int) -> "tuple[int, View] | None":
        """The parameter's axis that is the view's `axis`, and one slice along it as a view of the parameter's slice.

        None if it is no whole axis of the parameter.
        """
        if self.shape[axis] == 1:
            own, gone = self.source.index(1) if 1 in self.source else None, len(self.parts)
        else:
            gone = self.axes[axis][0]
            fits = [(math.prod(self.source[:n]), length) for n, length in enumerate(self.source)]
            place = math.prod(self.parts[:gone]), self.parts[gone]
            own = fits.index(place) if place in fits and len(self.axes[axis]) == 1 else None
        if own is None:
            return None
        axes = tuple(tuple(p - (p > gone) for p in parts) for index, parts in enumerate(self.axes) if index != axis)
        return own, View(self.source[:own] + self.source[own + 1 :], self.parts[:gone] + self.parts[gone + 1 :], axes)

    def reshape(self, shape: Shape) -> "View | None":
        """The reshaped view, or None if the new axes do not fall on whole parts, as in [2, 3] to [3, 2]."""
        pending = [(part, self.parts[part]) for axis in self.axes for part in axis]
        axes: list[list[tuple[int, int, int]]] = []
        cuts = itertools.count()
        for length in shape:
            axes.append([])
            while length > 1:
                part, size = pending.pop(0)
                if length % size and size % length:
                    return None
                taken = min(size, length)
                if taken < size:
                    pending.insert(0, (part, size // taken))
                axes[-1].append((part, next(cuts), taken))
                length //= taken
        pieces = sorted(piece for axis in axes for piece in axis)
        return View(
            self.source,
            tuple(size for *_, size in pieces),
            tuple(tuple(pieces.index(piece) for piece in axis) for axis in axes),
        )

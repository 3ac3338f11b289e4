"""A graph of ONNX operators whose nodes know their shapes, and which leaves out needless steps as it is built."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Shape = tuple[Any, ...]  # A free axis has a symbolic size.


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """One operator's result. Reshape and Expand take their target from `shape`.

    Beside ONNX's operators there are Input, Constant, Sizes (a vector of perhaps symbolic integers), Other (an
    equation for jax2onnx) and Result (one of its outputs). What describes each of these is in `value`.
    """

    op: str
    inputs: tuple["Node", ...]
    shape: Shape
    dtype: Any
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)
    value: Any = None

    @property
    def is_constant(self) -> bool:
        return self.op == "Constant"

    def become(self, other: "Node") -> None:
        vars(self).update(vars(other))


def widened(dtype: Any) -> Any:
    """Runtimes on a CPU lack most operators for floats of under 32 bits."""
    return np.dtype("float32") if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype


def is_static(shape: Iterable[Any]) -> bool:
    return not any(map(jax.export.is_symbolic_dim, shape))


def constant(value: Any) -> Node:
    if not jnp.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key):
        value = np.asarray(value)
        value = value.astype(widened(value.dtype), copy=False)
    return Node("Constant", (), value.shape, value.dtype, value=value)


def sizes(values: Iterable[Any]) -> Node:
    values = tuple(values)
    if is_static(values):
        return constant(np.array(values, np.int64))
    return Node("Sizes", (), (len(values),), np.dtype("int64"), value=values)


def like(x: Node, op: str, *others: Node, **attributes: Any) -> Node:
    """An operator whose result has the shape and type of its first input."""
    return Node(op, (x, *others), x.shape, x.dtype, attributes)


def reshape(x: Node, shape: Sequence[Any]) -> Node:
    shape, x = tuple(shape), x.inputs[0] if x.op == "Reshape" else x
    if shape == x.shape:
        return x
    if x.op == "Expand" and set(x.inputs[0].shape) <= {1}:
        return expand(reshape(x.inputs[0], (1,) * len(shape)), shape)
    return constant(x.value.reshape(shape)) if x.is_constant else Node("Reshape", (x,), shape, x.dtype)


def expand(x: Node, shape: Sequence[Any]) -> Node:
    """`x` has as many axes as `shape`, or none."""
    return x if x.shape == tuple(shape) else Node("Expand", (unexpanded(x),), tuple(shape), x.dtype)


def unexpanded(x: Node) -> Node:
    return x.inputs[0] if x.op == "Expand" else x


def transpose(x: Node, order: Sequence[int]) -> Node:
    order = list(map(int, order))
    if x.op == "Transpose":
        x, order = x.inputs[0], [x.attributes["perm"][axis] for axis in order]
    if order == sorted(order):
        return x
    if x.is_constant:
        return constant(x.value.transpose(order))
    return Node("Transpose", (x,), tuple(x.shape[axis] for axis in order), x.dtype, {"perm": order})


def elementwise(op: str, *inputs: Node, dtype: Any = None, **attributes: Any) -> Node:
    """It moves a transpose of its inputs to its result, where the next convolution's may cancel it."""
    varying = [x for x in inputs if x.shape and not x.is_constant]
    if varying and all(x.op == "Transpose" and x.attributes == varying[0].attributes for x in varying):
        order = varying[0].attributes["perm"]
        before = (transpose(x, np.argsort(order).tolist()) if x.shape else x for x in inputs)
        return transpose(elementwise(op, *before, dtype=dtype, **attributes), order)
    shape = jnp.broadcast_shapes(*(x.shape for x in inputs))
    return Node(op, inputs, shape, inputs[-1].dtype if dtype is None else np.dtype(dtype), attributes)


def cast(x: Node, dtype: Any) -> Node:
    return x if x.dtype == dtype else elementwise("Cast", x, dtype=dtype)


def in_order(outputs: Sequence[Node]) -> list[Node]:
    """The nodes that `outputs` need, each after its inputs."""
    done: dict[Node, None] = {}
    pending = list(reversed(outputs))
    while pending:
        if waiting := [x for x in pending[-1].inputs if x not in done]:
            pending += reversed(waiting)
        else:
            done[pending.pop()] = None
    return list(done)

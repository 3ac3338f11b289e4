"""The ONNX operators for the primitives that most layers are made of. None leaves an equation to jax2onnx.

A function in `OPERATORS` first takes `out`, which has only the shape and type of the result.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from robustlr.deploy._onnx import graph
from robustlr.deploy._onnx.graph import Node, cast, constant, elementwise, expand, like, reshape, sizes, transpose
from robustlr.deploy._onnx.patterns import Scalar, match

_WRAPPED = "Where", ("Less", "index", 0.0), ("Add", "index", Scalar("length")), "index"  # ONNX wraps by itself.


def _number(value: float, x: Node) -> Node:
    return constant(np.asarray(value, x.dtype))


def _plain(op: str, kinds: str, dtype: Any = None) -> Callable[..., Node | None]:
    """`kinds` are NumPy's letters for the types on which the operator means the same."""
    return lambda *inputs, **_: elementwise(op, *inputs, dtype=dtype) if _is_usual(inputs[0], kinds) else None


def _is_usual(x: Node, kinds: str) -> bool:
    """onnxruntime has few operators for narrow or unsigned integers."""
    return str(x.dtype) in ("bool", "int32", "int64", "float32", "float64") and x.dtype.kind in kinds


def _maximum(a: Node, b: Node) -> Node | None:
    for x, floor in ((a, b), (b, a)):
        if x.dtype.kind == "f" and match(0.0, floor) is not None:
            return elementwise("Relu", x)
    return _plain("Max", "if")(a, b)


def _power(x: Node, *, y: int) -> Node | None:
    if y in (2, 3) and _is_usual(x, "if"):
        return functools.reduce(functools.partial(elementwise, "Mul"), [x] * y)
    return _plain("Pow", "f")(x, _number(y, x)) if x.dtype.kind == "f" else None


def _select(which: Node, *cases: Node) -> Node | None:
    usual = which.dtype == bool and len(cases) == 2 and _is_usual(cases[0], "if")
    return elementwise("Where", which, cases[1], cases[0]) if usual else None


def _unequal(a: Node, b: Node) -> Node | None:
    return elementwise("Not", elementwise("Equal", a, b, dtype=bool)) if _is_usual(a, "bif") else None


_OF_FLOATS = {"pow": "Pow", "logistic": "Sigmoid"}
_OF_FLOATS |= {name: name.title() for name in ("exp", "log", "sqrt", "tanh", "erf", "sin", "cos")}
_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}

ELEMENTWISE: dict[str, Callable[..., Node | None]] = {
    **{name: _plain(op, "f") for name, op in _OF_FLOATS.items()},
    **{name: _plain(name.title(), "if") for name in ("add", "sub", "mul", "div", "min", "neg", "abs", "sign")},
    **{name: _plain(name.title(), "b") for name in ("and", "or", "not")},
    **{name: _plain(op, "if", bool) for name, op in _COMPARISONS.items()},
    "ne": _unequal,
    "max": _maximum,
    "rem": lambda a, b: elementwise("Mod", a, b, fmod=1) if _is_usual(a, "if") else None,
    "select_n": _select,
    "integer_pow": _power,
    "square": functools.partial(_power, y=2),
    "rsqrt": lambda x, **_: elementwise("Reciprocal", elementwise("Sqrt", x)),
    "erfc": lambda x: elementwise("Sub", _number(1, x), elementwise("Erf", x)),
    "convert_element_type": lambda x, *, new_dtype, **_: cast(x, graph.widened(new_dtype)),
}


def _broadcast(out: Node, x: Node, *, broadcast_dimensions: Sequence[int], **_: Any) -> Node:
    own = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return expand(reshape(x, [own.get(axis, 1) for axis in range(len(out.shape))]), out.shape)


def _reshape(out: Node, x: Node, *, dimensions: Sequence[int] | None = None, **_: Any) -> Node:
    return reshape(x if dimensions is None else transpose(x, dimensions), out.shape)


def _size(size: Any) -> Node:
    return reshape(sizes([size]), ())


def _iota(out: Node, *, dimension: int, **_: Any) -> Node:
    length = out.shape[dimension]
    if graph.is_static([length]):
        steps = constant(np.arange(length, dtype=out.dtype))
    else:
        steps = cast(Node("Range", (_size(0), _size(length), _size(1)), (length,), np.dtype("int64")), out.dtype)
    return _broadcast(out, steps, broadcast_dimensions=[dimension])


def _reduce(op: str, out: Node, x: Node, *, axes: Sequence[int], **_: Any) -> Node | None:
    if not axes or not _is_usual(x, "if"):
        return None
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return reshape(Node(op, (x, sizes(axes)), kept, x.dtype), out.shape)


def _cumsum(out: Node, x: Node, *, axis: int, reverse: bool) -> Node | None:
    return like(x, "CumSum", _size(axis), reverse=int(reverse)) if _is_usual(x, "if") else None


def _sliced(x: Node, starts: Sequence[Any], lengths: Sequence[Any], strides: Sequence[int] | None = None) -> Node:
    strides = strides or [1] * len(x.shape)
    if not (axes := [axis for axis, length in enumerate(lengths) if length != x.shape[axis]]):
        return x
    cuts = [(starts[axis], starts[axis] + lengths[axis] * strides[axis], axis, strides[axis]) for axis in axes]
    return Node("Slice", (x, *map(sizes, zip(*cuts, strict=True))), tuple(lengths), x.dtype)


def _split(out: Node, x: Node, *, axis: int, **params: Any) -> list[Node]:
    def along(values: Sequence[Any], value: Any) -> list[Any]:
        return [*values[:axis], value, *values[axis + 1 :]]

    parts = zip(itertools.accumulate(params["sizes"], initial=0), params["sizes"], strict=False)
    return [_sliced(x, along([0] * len(x.shape), start), along(x.shape, length)) for start, length in parts]


def _pad(out: Node, x: Node, value: Node, *, padding_config: Any) -> Node | None:
    low, high, between = zip(*padding_config, strict=True)
    if not graph.is_static(low + high) or any(between) or min(low + high) < 0 or not _is_usual(x, "if"):
        return None
    return Node("Pad", (x, sizes(low + high), value), out.shape, x.dtype)


def _gather(out: Node, x: Node, index: Node, *, dimension_numbers: Any, slice_sizes: Any, **params: Any) -> Node | None:
    """A lookup, or a slice. Where JAX would give NaN or clamp an index unasked, a runtime reports the index."""
    numbers, fill, mode = dimension_numbers, params["fill_value"], params["mode"]
    looked_up, batched = tuple(numbers.start_index_map), tuple(numbers.operand_batching_dims)
    if index.is_constant and len(index.shape) == 1:
        starts = dict(zip(looked_up, index.value.tolist(), strict=True))
        cuts = [(start, x.shape[axis], slice_sizes[axis]) for axis, start in starts.items()]
        if all(start >= 0 and (not graph.is_static(rest) or start <= rest[0] - rest[1]) for start, *rest in cuts):
            return reshape(_sliced(x, [starts.get(axis, 0) for axis in range(len(x.shape))], slice_sizes), out.shape)
    whole = all(slice_sizes[axis] == size for axis, size in enumerate(x.shape) if axis not in looked_up + batched)
    filled = mode == lax.GatherScatterMode.FILL_OR_DROP and fill is not None and not np.isnan(fill)
    if not whole or filled or len(looked_up) != 1 or looked_up != tuple(numbers.collapsed_slice_dims):
        return None
    (axis,), places = looked_up, index.shape[:-1]
    index = reshape(index, places)
    if mode == lax.GatherScatterMode.CLIP:
        index = like(cast(index, np.dtype("int64")), "Clip", _size(0), _size(x.shape[axis] - 1))
    elif (found := match(_WRAPPED, index)) and found["length"] == x.shape[axis]:
        index = expand(found["index"], places)
    before, after, offsets = x.shape[:axis], x.shape[axis + 1 :], list(numbers.offset_dims)
    others = [place for place in range(len(out.shape)) if place not in offsets]
    if not batched:
        index = index if _is_usual(index, "i") else cast(index, np.dtype("int64"))
        rows = Node("Gather", (x, index), (*before, *places, *after), x.dtype, {"axis": axis})
        return transpose(rows, np.argsort(offsets[:axis] + others + offsets[axis:]).tolist())
    if not batched == tuple(numbers.start_indices_batching_dims) == tuple(range(axis)):
        return None
    index = reshape(cast(index, np.dtype("int64")), (*places, 1))
    rows = Node("GatherND", (x, index), (*places, *after), x.dtype, {"batch_dims": axis})
    return transpose(rows, np.argsort(others + offsets).tolist())


def _product(out: Node, a: Node, b: Node, *, dimension_numbers: Any, **_: Any) -> Node | None:
    """A MatMul with a kernel on its right, where the quantiser looks for one, and with few transposes."""
    if not a.dtype == b.dtype == out.dtype or out.dtype.kind != "f":
        return None
    summed, batched = ([list(axes) for axes in pair] for pair in dimension_numbers)
    free = [[n for n in range(len(x.shape)) if n not in summed[i] + batched[i]] for i, x in enumerate((a, b))]
    last = [summed[i] == [len(x.shape) - 1] for i, x in enumerate((a, b))]
    left, right = (1, 0) if a.is_constant or (not b.is_constant and last[1] > last[0]) else (0, 1)
    x, y = (a, b)[left], (a, b)[right]
    batch, inner = [x.shape[n] for n in batched[left]], math.prod(x.shape[n] for n in summed[left])
    rows, columns = [x.shape[n] for n in free[left]], [y.shape[n] for n in free[right]]
    leading = [*batch, math.prod(rows)] if batch or not rows else rows
    x = reshape(transpose(x, batched[left] + free[left] + summed[left]), (*leading, inner))
    y = reshape(transpose(y, batched[right] + summed[right] + free[right]), (*batch, inner, math.prod(columns)))
    x = x if batch else _with_own_axes(x)
    result = reshape(Node("MatMul", (x, y), (*x.shape[:-1], y.shape[-1]), out.dtype), (*batch, *rows, *columns))
    axes = list(range(len(out.shape)))
    middle = len(batch) + len(rows)
    return transpose(result, axes[: len(batch)] + axes[middle:] + axes[len(batch) : middle]) if left else result


def _with_own_axes(x: Node) -> Node:
    """A matrix's rows before they were put in one line. Runtimes fuse a bias only if no reshape lies before it."""
    if x.op == "Reshape" and len(x.shape) == 2:
        axes = x.inputs[0].shape
        for split in reversed(range(1, len(axes))):
            if math.prod(axes[split:]) == x.shape[-1]:
                return reshape(x, (*axes[:split], x.shape[-1]))
    return x


def _convolution(out: Node, x: Node, kernel: Node, *, dimension_numbers: Any, **params: Any) -> Node | None:
    inputs, weights, outputs = dimension_numbers
    low, high = zip(*params["padding"], strict=True)
    if params["batch_group_count"] > 1 or max(params["lhs_dilation"]) > 1 or out.dtype != np.float32:
        return None
    if not graph.is_static(low + high) or min(low + high) < 0:
        return None
    attributes = {
        "strides": list(params["window_strides"]),
        "pads": list(map(int, low + high)),
        "dilations": list(params["rhs_dilation"]),
        "group": params["feature_group_count"],
    }
    operands, shape = (_reordered(x, inputs), transpose(kernel, weights)), tuple(out.shape[axis] for axis in outputs)
    return transpose(Node("Conv", operands, shape, out.dtype, attributes), np.argsort(outputs).tolist())


def _reordered(x: Node, order: Sequence[int]) -> Node:
    """Transposes a picture before it is normalised, as arithmetic on rows of three channels is slow."""
    if x.op not in ("Add", "Sub", "Mul", "Div") or not x.inputs[1].is_constant or x.inputs[0].shape != x.shape:
        return transpose(x, order)
    before, values = x.inputs
    return like(_reordered(before, order), x.op, transpose(values, order) if values.shape else values)


def _pool(op: str, out: Node, x: Node, *, window_dimensions: Any, window_strides: Any, **params: Any) -> Node | None:
    """Over the axes between the batch and the channels."""
    sides = list(zip(window_dimensions, window_strides, *zip(*params["padding"], strict=True), strict=True))
    if not 3 <= len(sides) <= 5 or x.dtype != np.float32 or not all(map(graph.is_static, sides)):
        return None
    if {sides[0], sides[-1]} != {(1, 1, 0, 0)} or max(*params["base_dilation"], *params["window_dilation"]) > 1:
        return None
    if not all(0 <= padding < window for window, _, *paddings in sides for padding in paddings):
        return None
    window, strides, low, high = ([int(n) for n in column] for column in zip(*sides[1:-1], strict=True))
    attributes: dict[str, Any] = {"kernel_shape": window, "strides": strides, "pads": low + high}
    attributes |= {"count_include_pad": 1} if op == "AveragePool" else {}
    order = [0, len(sides) - 1, *range(1, len(sides) - 1)]
    y = Node(op, (transpose(x, order),), tuple(out.shape[axis] for axis in order), x.dtype, attributes)
    y = y if op == "MaxPool" else elementwise("Mul", y, _number(math.prod(window), y))
    return transpose(y, np.argsort(order).tolist())


OPERATORS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("stop_gradient", "copy", "name", "sharding_constraint"), lambda out, x, **_: x),
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": lambda out, x, **_: reshape(x, out.shape),
    "transpose": lambda out, x, *, permutation: transpose(x, permutation),
    "dim_as_value": lambda out, *, dim: cast(_size(dim), out.dtype),
    "iota": _iota,
    "reduce_sum": functools.partial(_reduce, "ReduceSum"),
    "reduce_max": functools.partial(_reduce, "ReduceMax"),
    "reduce_min": functools.partial(_reduce, "ReduceMin"),
    "cumsum": _cumsum,
    "concatenate": lambda out, *parts, dimension: Node("Concat", parts, out.shape, out.dtype, {"axis": dimension}),
    "slice": lambda out, x, *, start_indices, strides, **_: _sliced(x, start_indices, out.shape, strides),
    "split": _split,
    "pad": _pad,
    "gather": _gather,
    "dot_general": _product,
    "conv_general_dilated": _convolution,
    "reduce_window_max": functools.partial(_pool, "MaxPool"),
    "reduce_window_sum": functools.partial(_pool, "AveragePool"),
}

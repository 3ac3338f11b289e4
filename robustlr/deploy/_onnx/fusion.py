"""Replaces the many steps of a normalisation, an activation or a softmax by the operator that runtimes have for it."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from robustlr.deploy._onnx.graph import Node, constant, elementwise, in_order, like, sizes
from robustlr.deploy._onnx.patterns import Found, OverRows, PerRow, Scalar, match

_HIDDEN = -1e30  # A score this low absorbs any other that is added to it.
_CHANNEL_STEP = 4  # onnxruntime's fast convolutions take only multiples of it.


def _mean(pattern: Any) -> PerRow:
    return PerRow(("Div", PerRow(OverRows("ReduceSum", pattern)), Scalar("width")))


def _normalised(top: Any, variance: Any) -> list[Any]:
    root = "Sqrt", PerRow(("Add", variance, Scalar("epsilon")))
    inverse = PerRow(("Reciprocal", root))
    return [("Mul", top, ("Mul", inverse, "scale")), ("Mul", top, inverse), ("Div", top, PerRow(root))]


def _halved(factor: Any) -> list[Any]:
    return [("Mul", ("Mul", 0.5, "x"), factor), ("Mul", "x", ("Mul", 0.5, factor)), ("Mul", 0.5, ("Mul", "x", factor))]


_CENTRED, _SQUARE = ("Sub", "x", _mean("x")), ("Mul", "x", "x")
_DIFFERENCE = "Sub", _mean(_SQUARE), ("Mul", _mean("x"), _mean("x"))
_VARIANCE = PerRow([_mean(("Mul", _CENTRED, _CENTRED)), ("Relu", _DIFFERENCE), _DIFFERENCE])
_LARGEST = PerRow(OverRows("ReduceMax", "x"))
_EXPONENTIAL = "Exp", ("Sub", "x", PerRow([_LARGEST, ("Max", -math.inf, _LARGEST)]))
_ERF = "Add", 1.0, ("Erf", [("Div", "x", math.sqrt(2)), ("Mul", "x", math.sqrt(0.5))])
_ERFC = "Sub", 1.0, ("Erf", ("Mul", ("Neg", "x"), math.sqrt(0.5)))
_CUBIC = "Add", "x", ("Mul", 0.044715, ("Mul", _SQUARE, "x"))
_TANH = "Add", 1.0, ("Tanh", ("Mul", math.sqrt(2 / math.pi), _CUBIC))


def _scale(found: Found) -> Node | None:
    """A normalisation's, if it is one stored number for each place in a row."""
    x = found["x"]
    if found["width"] != x.shape[-1]:
        return None
    scale = found.get("scale") or constant(np.ones((), x.dtype))
    values = _along(scale, x, -1)
    return None if values is None else constant(values)


def _layer_norm(found: Found) -> Node | None:
    scale = _scale(found)
    return scale and like(found["x"], "LayerNormalization", scale, epsilon=found["epsilon"])


def _rms_norm(found: Found) -> Node | None:
    """The operator is newer than our opset. This is the form in which onnxruntime recognises it."""
    if not (scale := _scale(found)):
        return None
    x = found["x"]
    squares = like(x, "Pow", constant(np.asarray(2, x.dtype)))
    mean = Node("ReduceMean", (squares, sizes([-1])), (*x.shape[:-1], 1), x.dtype)
    root = like(like(mean, "Add", constant(np.asarray(found["epsilon"], x.dtype))), "Sqrt")
    return like(like(x, "Div", root), "Mul", scale)


def _softmax(found: Found) -> Node:
    x = found["x"]
    masked = match(("Where", "allowed", "scores", Scalar("fill")), x)
    if masked and masked["fill"] <= _HIDDEN:  # A sum is faster than a choice, and all layers share its term.
        zero = constant(np.zeros((), x.dtype))
        x = elementwise("Add", masked["scores"], elementwise("Where", masked["allowed"], zero, x.inputs[2]))
    return like(x, "Softmax")


_FORMULAS: list[tuple[Any, Callable[[Found], Node | None]]] = [
    (_normalised(_CENTRED, _VARIANCE), _layer_norm),
    (_normalised(["x", ("Sub", "x", 0.0)], _mean(_SQUARE)), _rms_norm),
    (("Div", _EXPONENTIAL, PerRow(OverRows("ReduceSum", _EXPONENTIAL))), _softmax),
    (_halved([_ERF, _ERFC]), lambda found: like(found["x"], "Gelu")),
    (_halved(_TANH), lambda found: like(found["x"], "Gelu", approximate="tanh")),
]


def fuse(outputs: Sequence[Node]) -> None:
    """Changes the graph in place."""
    for node in in_order(outputs):
        for pattern, make in _FORMULAS if node.dtype == np.float32 else ():
            if (found := match(pattern, node)) and (fused := make(found)) and fused.shape == node.shape:
                node.become(fused)
    for node in _only_readers(outputs):
        if fused := _absorbed(node) or _trimmed(node):
            node.become(fused)
    for node in _only_readers(outputs):
        if node.op == "Conv":
            _align_channels(node)
    for node in in_order(outputs):
        source = node.inputs[0] if node.op == "LayerNormalization" else None
        if source and source.op == "Add" and not any(x.is_constant for x in source.inputs):
            source.op = "Sum"  # onnxruntime would fuse an Add with it, into an operator that takes four times as long.


def _only_readers(outputs: Sequence[Node]) -> list[Node]:
    """The nodes whose first input nothing else reads."""
    nodes = in_order(outputs)
    readers = collections.Counter([*outputs, *(x for node in nodes for x in node.inputs)])
    return [node for node in nodes if node.inputs and readers[node.inputs[0]] == 1]


def _along(values: Node, x: Node, axis: int) -> np.ndarray | None:
    """A constant as a vector along that axis of `x`, if it varies along no other."""
    if not values.is_constant or not isinstance(x.shape[axis], int):
        return None
    if values.value.size != (values.shape[axis] if values.shape else 1):
        return None
    return np.broadcast_to(values.value.ravel(), x.shape[axis])


def _absorbed(node: Node) -> Node | None:
    """A convolution or a normalisation with the scale or shift that follows it, such as a step of BatchNorm."""
    layer = node.inputs[0]
    if node.op not in ("Add", "Sub", "Mul", "Div") or layer.op not in ("Conv", "LayerNormalization"):
        return None
    values = _along(node.inputs[1], layer, 1 if layer.op == "Conv" else -1)
    if values is None or not all(x.is_constant for x in layer.inputs[1:]) or not np.isfinite(values).all():
        return None
    x, weights, *rest = layer.inputs
    bias = rest[0].value if rest else np.zeros_like(values)
    if node.op in ("Add", "Sub"):
        bias = bias + values if node.op == "Add" else bias - values
    elif node.inputs[1].value.size == 1 or not values.all():  # A number may scale one use of a shared kernel.
        return None
    else:
        factors = values if node.op == "Mul" else 1 / values
        weights, bias = constant((weights.value.T * factors).T), bias * factors
    return Node(layer.op, (x, weights, constant(bias)), layer.shape, layer.dtype, layer.attributes)


def _trimmed(node: Node) -> Node | None:
    """Two products in a row, without the zeros that give all layers of a stack one rank."""
    found = match(("MatMul", ("MatMul", "x", "first"), "last"), node)
    if not found or not all(found[name].is_constant and len(found[name].shape) == 2 for name in ("first", "last")):
        return None
    first, last = found["first"].value, found["last"].value
    if (used := first.any(0) & last.any(1)).all() or not used.any():
        return None
    inner = Node("MatMul", (found["x"], constant(first[:, used])), (*node.shape[:-1], int(used.sum())), node.dtype)
    return Node("MatMul", (inner, constant(last[used])), node.shape, node.dtype)


def _align_channels(second: Node) -> None:
    """Adds channels of zeros between two convolutions in a row. A runtime pads the kernels as it opens the file."""
    first, kernel, *bias = second.inputs
    if first.op != "Conv" or first.attributes["group"] > 1 or second.attributes["group"] > 1:
        return

    def padded(x: Node, axis: int) -> Node:
        after = [more * (n == axis) for n in range(len(x.shape))]
        shape = tuple(size + extra for size, extra in zip(x.shape, after, strict=True))
        return Node("Pad", (x, sizes([0] * len(after) + after)), shape, x.dtype)

    if more := -first.shape[1] % _CHANNEL_STEP:
        first.inputs, first.shape = (first.inputs[0], *(padded(x, 0) for x in first.inputs[1:])), padded(first, 1).shape
        second.inputs = first, padded(kernel, 1), *bias

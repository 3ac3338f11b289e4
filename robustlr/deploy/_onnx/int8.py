"""Stores an ONNX model's weights in eight bits, with a scale for each channel."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime import quantization

from robustlr.deploy._onnx import LEAST_QUANTIZED
from robustlr.deploy._onnx.convert import runner

_THIN = 32  # A product with no more inputs or outputs than this is as fast in floats.
_MOST_ERROR = 0.1  # Of a typical row of a product's result.
_LEAST_ROWS, _MOST_ROWS = 8, 256


def quantized(model: onnx.ModelProto, examples: Sequence[np.ndarray]) -> onnx.ModelProto:
    """Products run in integers where that pays, on inputs that are scaled anew in each call.

    All other large weights are only stored as integers. It uses up `model`.
    """
    _store_as_products_read(model.graph)
    products = _fit_for_integers(model, examples)
    for node in products:
        node.name = node.output[0]
    if products:
        with tempfile.TemporaryDirectory() as scratch, _without_advice():
            quantization.quantize_dynamic(
                model,
                path := Path(scratch, "model.onnx"),
                op_types_to_quantize=["MatMul"],
                nodes_to_quantize=[node.name for node in products],
                per_channel=True,
                reduce_range=True,  # x86 without VNNI adds two products in 16 bits, which holds weights of 7 bits.
                extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
            )
            model = onnx.load(path)
    _store_the_rest(model.graph)
    _tidy(model)
    return model


def _fit_for_integers(model: onnx.ModelProto, examples: Sequence[np.ndarray]) -> list[onnx.NodeProto]:
    """The products with a kernel that are wide enough, and whose inputs on these examples bear rounding.

    In some layers of a transformer a few entries are a thousand times the rest, which would then round to zero.
    """
    graph, count = model.graph, len(model.graph.output)
    kernels = {each.name: each for each in graph.initializer if _is_large(each) and len(each.dims) == 2}
    products = [node for node in graph.node if node.op_type == "MatMul" and node.input[1] in kernels]
    if not (products := [node for node in products if min(kernels[node.input[1]].dims) > _THIN]):
        return []
    graph.output.extend(onnx.ValueInfoProto(name=node.input[0]) for node in products)
    inputs = runner(model.SerializeToString())(*examples)[count:]
    del graph.output[count:]
    weights = (numpy_helper.to_array(kernels[node.input[1]]) for node in products)
    return [node for node, x, w in zip(products, inputs, weights, strict=True) if _rounding_error(x, w) <= _MOST_ERROR]


def _rounding_error(x: np.ndarray, kernel: np.ndarray) -> float:
    """What 256 levels for all of `x` cost the median row of the product, against what tells the rows apart."""
    if not (step := (x.max(initial=0) - x.min(initial=0)) / 255):
        return 0.0
    x = x.reshape(-1, x.shape[-1])[:_MOST_ROWS]
    signal = x - np.median(x, 0) if len(x) >= _LEAST_ROWS else x
    error, size = (np.median((rows @ kernel).std(1)) for rows in (np.rint(x / step) * step - x, signal))
    return float(error / size) if size else np.inf


@contextlib.contextmanager
def _without_advice() -> Iterator[None]:
    """The quantiser logs that a model should be optimised first, and would configure the root logger to do so."""
    root, handler = logging.getLogger(), logging.NullHandler()

    def is_news(record: logging.LogRecord) -> bool:
        return "pre-process" not in str(record.msg)

    root.addHandler(handler)
    root.addFilter(is_news)
    try:
        yield
    finally:
        root.removeFilter(is_news)
        root.removeHandler(handler)


def _is_large(tensor: onnx.TensorProto) -> bool:
    is_float = tensor.data_type == onnx.TensorProto.FLOAT
    return is_float and sum(n > 1 for n in tensor.dims) > 1 and np.prod(tensor.dims) >= LEAST_QUANTIZED


def _replace_nodes(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    count = len(graph.node)
    graph.node.extend(nodes)
    del graph.node[:count]


def _store_as_products_read(graph: onnx.GraphProto) -> None:
    """A tied table is stored transposed, where the quantiser sees it as a kernel. Its lookup transposes it back."""
    stored = {tensor.name: tensor for tensor in graph.initializer if _is_large(tensor) and len(tensor.dims) == 2}
    kernels = {node.input[1] for node in graph.node if node.op_type == "MatMul"}
    turned, others = [], []
    for node in graph.node:
        if node.op_type == "Transpose" and node.input[0] in stored.keys() - kernels and node.output[0] in kernels:
            table = stored[node.input[0]]
            table.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(table).T, node.output[0]))
            turned.append(helper.make_node("Transpose", node.output, node.input, perm=[1, 0]))
        else:
            others.append(node)
    _replace_nodes(graph, turned + others)


def _store_the_rest(graph: onnx.GraphProto) -> None:
    """Tables, convolutions' kernels and the other uses of a product's kernel, as integers times scales.

    The quantiser would give a table one scale, and a tied table a second copy. A runtime multiplies these out as it
    opens the file, except for a table, of which only the rows that are looked up become floats.
    """
    names, first = {tensor.name for tensor in graph.initializer}, []
    rows: dict[str, tuple[str, str]] = {}

    def add(op: str, inputs: list[str], output: str, **attributes: Any) -> str:
        first.append(helper.make_node(op, inputs, [output], **attributes))
        return output

    columns: dict[str, tuple[str, str]] = {}
    for index in reversed(range(len(graph.initializer))):
        if not _is_large(tensor := graph.initializer[index]):
            continue
        name, integers, scales = tensor.name, f"{tensor.name}_quantized", f"{tensor.name}_scale"
        if integers in names:
            columns[name] = integers, scales
        elif np.isfinite(array := numpy_helper.to_array(tensor)).all():
            graph.initializer.extend(map(numpy_helper.from_array, _rounded(array), (integers, scales)))
            if array.ndim == 2 and len(array) > 1:
                rows[name] = integers, scales
        else:
            continue
        add("Mul", [add("Cast", [integers], f"{name}_float", to=onnx.TensorProto.FLOAT), scales], name)
        del graph.initializer[index]
    nodes = []
    for node in graph.node:
        name, output = node.input[0] if node.input else "", node.output[0]
        if node.op_type == "Transpose" and name in columns:
            integers, scales = columns[name]
            graph.initializer.append(numpy_helper.from_array(np.array([-1, 1], np.int64), f"{output}_shape"))
            turned = add("Transpose", [integers], f"{output}_rows", perm=[1, 0])
            rows[output] = turned, add("Reshape", [scales, f"{output}_shape"], f"{output}_steps")
        if node.op_type == "Gather" and name in rows and not any(attribute.i for attribute in node.attribute):
            picked = [f"{output}_rows", f"{output}_steps"]
            nodes += [
                helper.make_node("Gather", [t, node.input[1]], [p]) for t, p in zip(rows[name], picked, strict=True)
            ]
            nodes.append(helper.make_node("Cast", picked[:1], [f"{output}_float"], to=onnx.TensorProto.FLOAT))
            node = helper.make_node("Mul", [f"{output}_float", picked[1]], [output])
        nodes.append(node)
    _replace_nodes(graph, first + nodes)


def _rounded(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A scale for each row of a table, or each output channel of a convolution."""
    axis = next(axis for axis, n in enumerate(array.shape) if n > 1)
    largest = np.abs(array).max(tuple(n for n in range(array.ndim) if n != axis), keepdims=True)
    scales = np.where(largest > 0, largest / 127, 1).astype(np.float32)
    return np.rint(array / scales).astype(np.int8), scales


def _tidy(model: onnx.ModelProto) -> None:
    """Drops the nodes that nothing reads, the zero points, which are all zero, and the quantiser's notes."""
    graph = model.graph
    read, kept = {output.name for output in graph.output}, []
    for node in reversed(graph.node):
        if read.intersection(node.output):
            if node.op_type == "MatMulInteger":
                del node.input[3:]
            node.ClearField("name")
            read |= _reads(node)
            kept.append(node)
    _replace_nodes(graph, kept[::-1])
    graph.ClearField("value_info")
    model.ClearField("metadata_props")


def _reads(node: onnx.NodeProto) -> set[str]:
    bodies = (attribute.g for attribute in node.attribute if attribute.HasField("g"))
    return set(node.input).union(*(_reads(inner) for body in bodies for inner in body.node))

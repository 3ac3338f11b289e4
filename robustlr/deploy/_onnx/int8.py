"""Stores an ONNX model's weights in eight bits, with a scale for each channel."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime import quantization

from robustlr.deploy._onnx import LEAST_QUANTIZED
from robustlr.deploy._onnx.conversion import names_read, runner

_THIN = 16  # A product with no more inputs or outputs than this is as fast in floats.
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
    _look_up_integers(model.graph)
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
    kernels, turned, others = _kernel_names(graph), [], []
    for node in graph.node:
        if node.op_type == "Transpose" and node.input[0] in stored.keys() - kernels and node.output[0] in kernels:
            table = stored[node.input[0]]
            table.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(table).T, node.output[0]))
            turned.append(helper.make_node("Transpose", node.output, node.input, perm=[1, 0]))
        else:
            others.append(node)
    _replace_nodes(graph, turned + others)


def _store_the_rest(graph: onnx.GraphProto) -> None:
    """The other large weights become integers times scales, which a runtime multiplies out as it opens the file.

    The quantiser would give a table one scale, and a tied table a second copy.
    """
    names, kernels, nodes = {tensor.name for tensor in graph.initializer}, _kernel_names(graph), []
    for index in reversed(range(len(graph.initializer))):
        if not _is_large(tensor := graph.initializer[index]):
            continue
        name, parts = tensor.name, (f"{tensor.name}_quantized", f"{tensor.name}_scale")  # As the quantiser names them.
        if parts[0] not in names:
            if not np.isfinite(array := numpy_helper.to_array(tensor)).all():
                continue
            graph.initializer.extend(map(numpy_helper.from_array, _rounded(array, name in kernels), parts))
        nodes += _multiplied_out(*parts, name)
        del graph.initializer[index]
    _replace_nodes(graph, [*nodes, *graph.node])


def _rounded(array: np.ndarray, is_kernel: bool) -> tuple[np.ndarray, np.ndarray]:
    """A scale for each output of a product or a convolution, and for each row of a table."""
    first = next(axis for axis, n in enumerate(array.shape) if n > 1)
    largest = np.abs(array).max(-2 if is_kernel else tuple(range(first + 1, array.ndim)), keepdims=True)
    scales = np.where(largest > 0, largest / 127, 1).astype(np.float32)
    return np.rint(array / scales).astype(np.int8), scales


def _multiplied_out(integers: str, scales: str, output: str) -> list[onnx.NodeProto]:
    cast = helper.make_node("Cast", [integers], [f"{output}_float"], to=onnx.TensorProto.FLOAT)
    return [cast, helper.make_node("Mul", [*cast.output, scales], [output])]


def _look_up_integers(graph: onnx.GraphProto) -> None:
    """Only the rows that are looked up become floats, so a table stays small in memory too."""
    shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    sources = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Transpose"}
    graph.initializer.append(numpy_helper.from_array(np.array([-1, 1], np.int64), "/column"))
    nodes = []

    def add(op: str, inputs: list[str], output: str) -> str:
        nodes.append(helper.make_node(op, inputs, [output]))
        return output

    for node in graph.node:
        is_lookup = node.op_type == "Gather" and not any(attribute.i for attribute in node.attribute)
        stored = sources.get(node.input[0], node.input[0]) if is_lookup else None
        integers, scales, output = f"{stored}_quantized", f"{stored}_scale", node.output[0]
        if len(shapes.get(integers, ())) != 2 or (stored == node.input[0]) != (shapes[scales][1:] == [1]):
            nodes.append(node)  # It is no table with a scale for each row.
            continue
        if stored != node.input[0]:
            integers = add("Transpose", [integers], f"{output}_table")
            scales = add("Reshape", [scales, "/column"], f"{output}_column")
        rows = add("Gather", [integers, node.input[1]], f"{output}_rows")
        steps = add("Gather", [scales, node.input[1]], f"{output}_steps")
        nodes += _multiplied_out(rows, steps, output)
    _replace_nodes(graph, nodes)


def _kernel_names(graph: onnx.GraphProto) -> set[str]:
    return {node.input[1] for node in graph.node if node.op_type == "MatMul"}


def _tidy(model: onnx.ModelProto) -> None:
    """Drops the nodes that nothing reads, the zero points, which are all zero, and the quantiser's notes."""
    graph = model.graph
    read, kept = {output.name for output in graph.output}, []
    for node in reversed(graph.node):
        if read.intersection(node.output):
            if node.op_type == "MatMulInteger":
                del node.input[3:]
            node.ClearField("name")
            read |= names_read(node)
            kept.append(node)
    _replace_nodes(graph, kept[::-1])
    graph.ClearField("value_info")
    model.ClearField("metadata_props")

"""From a traced model to an ONNX file, and to onnxruntime's function for that file."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx
import onnxruntime
from jax.interpreters import partial_eval

from robustlr.deploy._onnx import graph
from robustlr.deploy._onnx.fusion import fuse
from robustlr.deploy._onnx.lowering import lowered
from robustlr.deploy._onnx.writer import written
from robustlr.deploy._tracing import Traced


def to_model(traced: Traced) -> onnx.ModelProto:
    jaxpr, _ = partial_eval.dce_jaxpr(traced.jaxpr.jaxpr, True, instantiate=True)  # Dropout's keys may be in a scan.
    inputs = {name: graph.Node("Input", (), x.shape, graph.widened(x.dtype)) for name, x in traced.inputs.items()}
    types = (graph.widened(var.aval.dtype) for var in jaxpr.invars)  # type: ignore[attr-defined]
    outputs = lowered(traced.jaxpr.replace(jaxpr=jaxpr), list(map(graph.cast, inputs.values(), types)))
    fuse(outputs)
    return written(inputs, dict(zip(traced.outputs, outputs, strict=True)))


def serialized(model: onnx.ModelProto, metadata: Mapping[str, str]) -> bytes:
    _drop_unused_constants(model.graph)
    onnx.helper.set_model_props(model, dict(metadata))
    return model.SerializeToString()


def runner(content: bytes, threads: int | None = None) -> Callable[..., Sequence[np.ndarray]]:
    """It takes the inputs in their order."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Idle threads would slow JAX down.
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    kinds = {x.name: getattr(onnx.TensorProto, x.type[len("tensor(") : -1].upper()) for x in session.get_inputs()}
    types = {name: onnx.helper.tensor_dtype_to_np_dtype(kind) for name, kind in kinds.items()}
    return lambda *xs: session.run(None, {n: np.asarray(x, types[n]) for n, x in zip(types, xs, strict=True)})


def names_read(node: onnx.NodeProto) -> set[str]:
    """With those that its loop or its branches read."""
    inner = (each for body in _bodies(node) for each in body.node)
    outputs = (output.name for body in _bodies(node) for output in body.output)
    return set(node.input).union(outputs, *map(names_read, inner))


def _bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _drop_unused_constants(body: onnx.GraphProto) -> None:
    """onnxruntime would warn of each whenever it opens the file."""
    read = {output.name for output in body.output}.union(*map(names_read, body.node))
    for index in reversed(range(len(body.initializer))):
        if body.initializer[index].name not in read:
            del body.initializer[index]
    for inner in (inner for node in body.node for inner in _bodies(node)):
        _drop_unused_constants(inner)

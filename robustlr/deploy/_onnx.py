"""Turns a traced model into ONNX, through jax2onnx."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from robustlr.deploy._onnx_forms import FORMS

_OPSET = 21
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr", "remat2": "jaxpr"}


@contextlib.contextmanager
def _leaving_jax_as_it_was() -> Iterator[None]:
    """jax2onnx replaces some of JAX's functions for good, such as `jnp.cumsum` by one that takes other arguments."""
    before = {module: dict(vars(module)) for module in (jnp, jax.lax, jax.nn, jax.random)}
    try:
        yield
    finally:
        for module, members in before.items():
            vars(module).update(members)


@contextlib.contextmanager
def _without_lines_on_untyped_values() -> Iterator[None]:
    """The writer logs one for each constant without a type, which runtimes infer. Its other warnings are shown."""

    def is_news(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("The value type for shape")

    (logger := logging.getLogger("onnx_ir.serde")).addFilter(is_news)
    try:
        yield
    finally:
        logger.removeFilter(is_news)


@_leaving_jax_as_it_was()
@_without_lines_on_untyped_values()
def to_onnx(traced: core.ClosedJaxpr, metadata: dict[str, str]) -> tuple[bytes, Callable[[np.ndarray], np.ndarray]]:
    """The file, and onnxruntime's function for it.

    The model comes traced, because jax2onnx replaces Flax's layers while it runs, which the rewriter could not follow.
    """
    import jax2onnx
    import onnx
    import onnxruntime

    (inputs,) = traced.in_avals
    jaxpr, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True], instantiate=True)  # Dropout's keys may be in a scan.
    model: Any = jax2onnx.to_onnx(
        lambda x: _replay(jaxpr, traced.consts, [x])[0],
        [jax.ShapeDtypeStruct(inputs.shape, inputs.dtype)],  # type: ignore[attr-defined]
        model_name="robustlr",
        opset=_OPSET,
        input_names=["x"],
        output_names=["logits"],
    )
    _drop_unused_constants(model.graph)
    onnx.helper.set_model_props(model, metadata)
    content = model.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda x: session.run(None, {"x": x})[0]


def _drop_unused_constants(graph: Any) -> set[str]:
    """onnxruntime would warn of each whenever it opens the file. The result is the names that `graph` reads."""
    read = {output.name for output in graph.output}
    for node in graph.node:
        read.update(node.input, *(_drop_unused_constants(each.g) for each in node.attribute if each.HasField("g")))
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in read:
            del graph.initializer[index]
    return read


def _replay(jaxpr: core.Jaxpr, consts: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    """Evaluates `jaxpr` with its calls inlined, and with other forms of what jax2onnx cannot lower for any batch."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(var: Any) -> Any:
        return var.val if isinstance(var, core.Literal) else values[var]

    for eqn in jaxpr.eqns:
        name, params, inputs = eqn.primitive.name, eqn.params, list(map(read, eqn.invars))
        if name in _CALLS:
            called = params[_CALLS[name]]
            outputs = _replay(getattr(called, "jaxpr", called), getattr(called, "consts", ()), inputs)
        elif name in FORMS and (output := FORMS[name](*inputs, **params)) is not None:
            outputs = [output]
        else:
            outputs = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(params))
            outputs = outputs if eqn.primitive.multiple_results else [outputs]
        values.update(zip(eqn.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))

"""Has jax2onnx convert an equation that we have no operator for, such as a loop."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from robustlr.deploy._onnx.forms import FORMS
from robustlr.deploy._onnx.graph import Node, widened
from robustlr.deploy._onnx.lowering import bind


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
def converted(node: Node, model_inputs: Sequence[Node], opset: int) -> Any:
    """The graph for a node of the kind Other.

    Its inputs `in0`, `in1` and so on are the operands that are no constants, and then the model's inputs, which tell
    the sizes of the free axes.
    """
    import jax2onnx

    def equation(*arrays: jax.Array) -> list[jax.Array]:
        given = iter(arrays)
        operands = [x.value if x.is_constant else next(given) for x in node.inputs]
        typed = map(_as_type, operands, (var.aval.dtype for var in node.value.invars))
        return [_as_type(y, widened(y.dtype)) for y in _evaluated(node.value, list(typed))]

    inputs = [*(x for x in node.inputs if not x.is_constant), *model_inputs]
    shapes = [jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in inputs]
    model: Any = jax2onnx.to_onnx(equation, shapes, opset=opset, input_names=[f"in{n}" for n in range(len(inputs))])
    return model.graph


def _as_type(x: Any, dtype: Any) -> Any:
    return x if x.dtype == dtype else x.astype(dtype)


def _evaluated(eqn: core.JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
    """In another form, where jax2onnx cannot lower it for any batch."""
    name = eqn.primitive.name
    if name in FORMS and (output := FORMS[name](*inputs, **eqn.params)) is not None:
        return [output]
    return bind(eqn, inputs)

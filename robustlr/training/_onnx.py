"""Turns a traced model into ONNX, through jax2onnx."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend import core
from jax.interpreters import partial_eval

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


@_leaving_jax_as_it_was()
def to_onnx(traced: core.ClosedJaxpr, metadata: dict[str, str]) -> tuple[bytes, Callable[[np.ndarray], np.ndarray]]:
    """The file, and onnxruntime's function for it.

    The model comes traced, because jax2onnx replaces Flax's layers while it runs, which the rewriter could not follow.
    """
    import jax2onnx
    import onnx
    import onnxruntime

    logging.getLogger("onnx_ir.serde").setLevel(logging.ERROR)  # A line for each constant without a type.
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
        elif name in _FORMS and (output := _FORMS[name](*inputs, **params)) is not None:
            outputs = [output]
        else:
            outputs = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(params))
            outputs = outputs if eqn.primitive.multiple_results else [outputs]
        values.update(zip(eqn.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _pool(layer: str) -> Callable[..., jax.Array | None]:
    """Flax's pooling layer, which becomes one operation, for a window over the two axes before the channels."""

    def pool(x: jax.Array, *, window_dimensions: Any, window_strides: Any, padding: Any, **dilations: Any) -> Any:
        sides = list(zip(window_dimensions, window_strides, padding, strict=True))
        if x.ndim < 4 or {*sides[:-3], sides[-1]} != {(1, 1, (0, 0))} or max(map(max, dilations.values())) > 1:
            return None
        window, strides, pads = zip(*sides[-3:-1], strict=True)
        images = x if x.ndim == 4 else x.reshape(-1, *x.shape[-3:])
        images = _pad(images, -np.inf if layer == "max_pool" else 0.0, padding_config=[(0, 0), *pads, (0, 0)])
        y = getattr(nnx, layer)(images, window_shape=window, strides=strides, padding="VALID")
        y = y if layer == "max_pool" else y * (window[0] * window[1])
        return y if x.ndim == 4 else y.reshape(*x.shape[:-3], *y.shape[1:])

    return pool


def _pad(x: jax.Array, value: Any, *, padding_config: Any) -> Any:
    if any(min(sides) < 0 or any(sides[2:]) for sides in padding_config):
        return None
    for axis, (low, high, *_) in enumerate(padding_config):
        if low or high:
            edge = jnp.zeros_like(jax.lax.slice_in_dim(x, 0, 1, axis=axis)) + value
            x = jax.lax.concatenate([edge] * low + [x] + [edge] * high, axis)
    return x


_FORMS: dict[str, Callable[..., Any]] = {
    "reduce_window_max": _pool("max_pool"),
    "reduce_window_sum": _pool("avg_pool"),
    "pad": _pad,
}

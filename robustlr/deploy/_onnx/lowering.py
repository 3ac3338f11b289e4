"""Turns a traced model into a graph. What depends on no input is computed here, once."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from robustlr.deploy._onnx import graph
from robustlr.deploy._onnx.graph import Node
from robustlr.deploy._onnx.operators import ELEMENTWISE, OPERATORS
from robustlr.weights import scan_counts

_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr", "remat2": "jaxpr"}

_VIEWS = "broadcast_in_dim", "reshape", "squeeze", "transpose", "iota", "stop_gradient"  # They copy no constant.
_SMALL = 1024  # A constant of up to so many entries is stored even if it follows from smaller ones.
_MOST_LAYERS = 128  # A longer scan stays a loop.


def lowered(called: Any, inputs: Sequence[Node]) -> list[Node]:
    """The outputs of a jaxpr, closed or not."""
    jaxpr, consts = getattr(called, "jaxpr", called), map(graph.constant, getattr(called, "consts", ()))
    nodes = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs], strict=True))

    def read(var: Any) -> Node:
        return graph.constant(np.asarray(var.val, var.aval.dtype)) if hasattr(var, "val") else nodes[var]

    for eqn in jaxpr.eqns:
        nodes.update(zip(eqn.outvars, _equation(eqn, list(map(read, eqn.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def bind(eqn: core.JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
    outputs = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
    return outputs if eqn.primitive.multiple_results else [outputs]


def _equation(eqn: Any, inputs: list[Node]) -> list[Node]:
    name, results = eqn.primitive.name, [var.aval for var in eqn.outvars]
    if name in _CALLS:
        return lowered(eqn.params[_CALLS[name]], inputs)
    if name in ELEMENTWISE and (output := _elementwise(eqn, ELEMENTWISE[name], inputs)):
        return [output]
    if name not in _VIEWS and (outputs := _computed(eqn, inputs, [result.shape for result in results])):
        return outputs
    if name == "scan" and (outputs := _layer_by_layer(inputs, eqn.params)):
        return outputs
    if name in OPERATORS:
        wanted = Node("", (), results[0].shape, graph.widened(results[0].dtype))
        if made := OPERATORS[name](wanted, *inputs, **eqn.params):
            return made if isinstance(made, list) else [made]
    other = Node("Other", tuple(inputs), (), None, value=eqn)
    return [Node("Result", (other,), r.shape, graph.widened(r.dtype), value=index) for index, r in enumerate(results)]


def _elementwise(eqn: Any, make: Callable[..., Node | None], inputs: list[Node]) -> Node | None:
    """ONNX broadcasts by itself, so an expansion is put off until something needs it."""
    inputs = list(map(graph.unexpanded, inputs))
    shape = jnp.broadcast_shapes(*(x.shape for x in inputs))
    computed = _computed(eqn, inputs, [shape], broadcast=True)
    output = computed[0] if computed else make(*inputs, **eqn.params)
    return output and graph.expand(output, eqn.outvars[0].aval.shape)


def _computed(eqn: Any, inputs: list[Node], shapes: list[graph.Shape], broadcast: bool = False) -> list[Node] | None:
    """The outputs as constants, if they are, and if that makes the file no larger."""
    if not inputs or not all(x.is_constant for x in inputs) or not all(map(graph.is_static, shapes)):
        return None
    if sum(map(math.prod, shapes)) > max(sum(math.prod(x.shape) for x in inputs), _SMALL):
        return None
    values = [jnp.asarray(x.value, var.aval.dtype) for x, var in zip(inputs, eqn.invars, strict=True)]
    return list(map(graph.constant, bind(eqn, jnp.broadcast_arrays(*values) if broadcast else values)))


def _layer_by_layer(inputs: list[Node], params: dict[str, Any]) -> list[Node] | None:
    """A scan over stored layers, written out so that each can be fused and quantised."""
    (fixed, carried), length = scan_counts(params), params["length"]
    carry, stacks = inputs[fixed : fixed + carried], inputs[fixed + carried :]
    if not stacks or not all(x.is_constant for x in stacks) or not 0 < length <= _MOST_LAYERS:
        return None
    rows: list[list[Node]] = [[]] * length
    for index in reversed(range(length)) if params["reverse"] else range(length):
        layer = [graph.constant(stack.value[index]) for stack in stacks]
        outputs = lowered(params["jaxpr"], [*inputs[:fixed], *carry, *layer])
        carry, rows[index] = outputs[:carried], [graph.reshape(y, (1, *y.shape)) for y in outputs[carried:]]
    stacked = functools.partial(Node, "Concat", attributes={"axis": 0})
    return carry + [stacked(ys, (length, *ys[0].shape[1:]), ys[0].dtype) for ys in zip(*rows, strict=True)]

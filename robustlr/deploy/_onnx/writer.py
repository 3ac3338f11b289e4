"""Writes a graph as ONNX's protocol buffer, with each array and each computation once."""

import ast
import hashlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from robustlr.deploy._onnx import graph, others
from robustlr.deploy._onnx.graph import Node

OPSET = 21

_BROADCASTING = "Add", "Sub", "Mul", "Div"
_SIZE_OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Pow: "Pow"}
_SIZE_FUNCTIONS = {"mod": "Mod", "max": "Max", "min": "Min"}


def written(inputs: Mapping[str, Node], outputs: Mapping[str, Node]) -> onnx.ModelProto:
    writer = _Writer(inputs)
    for node in graph.in_order(list(outputs.values())):
        if not node.is_constant and node not in writer.names:
            writer.names[node] = writer.write(node)
    for name, node in outputs.items():
        writer.nodes.append(helper.make_node("Identity", [writer.name(node)], [name]))
    opsets = [helper.make_opsetid("", OPSET)]
    body = helper.make_graph(writer.nodes, "robustlr", _declared(inputs), _declared(outputs))
    model = helper.make_model(body, opset_imports=opsets, ir_version=helper.find_min_ir_version_for(opsets))
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in writer.arrays.items())
    return model


def _declared(nodes: Mapping[str, Node]) -> list[onnx.ValueInfoProto]:
    shapes = ([int(n) if graph.is_static([n]) else str(n) for n in node.shape] for node in nodes.values())
    types = (helper.np_dtype_to_tensor_dtype(node.dtype) for node in nodes.values())
    return list(map(helper.make_tensor_value_info, nodes, types, shapes))


def _fingerprint(array: np.ndarray) -> tuple[Any, ...]:
    return array.dtype, array.shape, hashlib.sha256(np.ascontiguousarray(array).data).digest()


class _Writer:
    def __init__(self, inputs: Mapping[str, Node]) -> None:
        self.inputs = inputs
        self.names: dict[Node, Any] = {node: name for name, node in inputs.items()}
        self.nodes: list[onnx.NodeProto] = []
        self.arrays: dict[str, np.ndarray] = {}
        self._known: dict[Any, str] = {}
        self._fresh = (f"/{number}" for number in itertools.count())

    def name(self, node: Node) -> str:
        if node not in self.names:
            self.names[node] = self.store(node.value)
        return self.names[node]

    def store(self, array: np.ndarray) -> str:
        """A tied matrix is stored once, and a runtime transposes it as it opens the file."""
        if (key := _fingerprint(array)) in self._known:
            return self._known[key]
        if array.ndim == 2 and any(known[:2] == (array.dtype, array.T.shape) for known in self._known):  # noqa: SIM102
            if twin := self._known.get(_fingerprint(array.T)):
                return self.add("Transpose", twin, perm=[1, 0])
        name = self._known[key] = next(self._fresh)
        self.arrays[name] = array
        return name

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        if (key := (op, inputs, repr(attributes))) not in self._known:
            self._known[key] = next(self._fresh)
            self.nodes.append(helper.make_node(op, inputs, [self._known[key]], **attributes))
        return self._known[key]

    def write(self, node: Node) -> Any:
        if node.op == "Other":
            return self._other(node)
        if node.op == "Result":
            return self.names[node.inputs[0]][node.value]
        if node.op == "Sizes":
            return self._sizes(node.value)
        inputs, attributes = list(node.inputs), node.attributes
        if node.op in _BROADCASTING and inputs[1].is_constant and inputs[0].shape == node.shape:
            # Runtimes fuse a bias or a scale only if it is a vector or a number.
            inputs[1] = graph.reshape(inputs[1], list(itertools.dropwhile(lambda n: n == 1, inputs[1].shape)))
        names = list(map(self.name, inputs))
        if node.op == "Cast":
            attributes = {"to": helper.np_dtype_to_tensor_dtype(node.dtype)}
        if node.op == "Expand":
            names.append(self._sizes(node.shape))
        if node.op == "Reshape":
            names.append(self._sizes(_reshape_target(inputs[0].shape, node.shape)))
        return self.add(node.op, *names, **attributes)

    def _sizes(self, values: Sequence[Any]) -> str:
        if graph.is_static(values):
            return self.store(np.array(values, np.int64))
        formulas = (ast.parse(str(value).replace("^", "**"), mode="eval").body for value in values)
        return self.add("Concat", *map(self._size, formulas), axis=0)

    def _size(self, formula: Any) -> str:
        """A symbolic size, from the way that JAX prints it."""
        if isinstance(formula, ast.Constant):
            return self._sizes([formula.value])
        if isinstance(formula, ast.Name):
            axes = ((name, axis, n) for name, node in self.inputs.items() for axis, n in enumerate(node.shape))
            name, axis = next((name, axis) for name, axis, n in axes if str(n) == formula.id)
            return self.add("Shape", name, start=axis, end=axis + 1)
        if isinstance(formula, ast.UnaryOp):
            return self.add("Neg", self._size(formula.operand))
        if isinstance(formula, ast.BinOp):
            return self.add(_SIZE_OPERATORS[type(formula.op)], self._size(formula.left), self._size(formula.right))
        a, b = map(self._size, formula.args)
        if formula.func.id == "floordiv":  # Div rounds toward zero.
            return self.add("Div", self.add("Sub", a, self.add("Mod", a, b)), b)
        return self.add(_SIZE_FUNCTIONS[formula.func.id], a, b)

    def _other(self, node: Node) -> list[str]:
        """Takes in jax2onnx's graph for one equation."""
        operands = [x for x in node.inputs if not x.is_constant]
        part = others.converted(node, list(self.inputs.values()), OPSET)
        names = {f"in{index}": self.name(x) for index, x in enumerate([*operands, *self.inputs.values()])}
        names |= {tensor.name: self.store(numpy_helper.to_array(tensor)) for tensor in part.initializer} | {"": ""}
        for inner in part.node:
            self._rename(inner, names)
        self.nodes += part.node
        return [names[output.name] for output in part.output]

    def _rename(self, node: onnx.NodeProto, names: dict[str, str]) -> None:
        node.ClearField("name")
        node.ClearField("metadata_props")
        node.input[:] = [names[name] for name in node.input]
        for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
            local = dict(names)
            for value in (*body.input, *body.initializer):
                local[value.name] = value.name = next(self._fresh)
            for inner in body.node:
                self._rename(inner, local)
            for value in body.output:
                value.name = local[value.name]
            body.ClearField("value_info")
        names.update({name: next(self._fresh) for name in node.output if name})
        node.output[:] = [names[name] for name in node.output]


def _reshape_target(before: graph.Shape, after: graph.Shape) -> Sequence[Any]:
    """With 0 for a free axis that stays and -1 for one other, most targets are constants."""
    target = [
        n if graph.is_static([n]) else 0 if before[axis : axis + 1] == (n,) else -1 for axis, n in enumerate(after)
    ]
    return target if target.count(-1) <= 1 else after

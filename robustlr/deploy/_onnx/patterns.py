"""Recognises formulas in a graph.

A pattern is a tuple of an operator and the patterns of its inputs, a list of alternatives, a number, a name that stands
for the same node wherever it occurs, or one of the classes here.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax

from robustlr.deploy._onnx.graph import Node

Found = dict[str, Any]

_COMMUTATIVE = "Add", "Mul", "Max"


@dataclasses.dataclass(frozen=True)
class Scalar:
    """Any constant of one entry. Its value is found under `name`."""

    name: str


@dataclasses.dataclass(frozen=True)
class PerRow:
    """`pattern`, before or after a reshape that adds or drops a last axis of one entry."""

    pattern: Any


@dataclasses.dataclass(frozen=True)
class OverRows:
    """The reduction `op` of `pattern` over its last axis."""

    op: str
    pattern: Any


def match(pattern: Any, node: Node) -> Found | None:
    return next(_matches(pattern, node, {}), None)


def _scalar(node: Node) -> float | None:
    is_number = node.is_constant and not jax.dtypes.issubdtype(node.dtype, jax.dtypes.prng_key)
    return node.value.item() if is_number and node.value.size == 1 else None


def _matches(pattern: Any, node: Node, found: Found) -> Iterator[Found]:
    match pattern:
        case str() if found.get(pattern, node) is node:
            yield found | {pattern: node}
        case float() if (value := _scalar(node)) is not None and math.isclose(value, pattern, rel_tol=1e-6):
            yield found
        case Scalar(name) if (value := _scalar(node)) is not None and found.get(name, value) == value:
            yield found | {name: value}
        case list():
            for alternative in pattern:
                yield from _matches(alternative, node, found)
        case PerRow(inner):
            source = node.inputs[0] if node.op == "Reshape" else node
            same_rows = (*node.shape, 1) == source.shape or node.shape == (*source.shape, 1)
            yield from _matches(inner, source if same_rows else node, found)
        case OverRows(op, inner) if node.op == op and node.inputs[1].value.tolist() == [len(node.shape) - 1]:
            yield from _matches(inner, node.inputs[0], found)
        case (op, *inputs) if node.op == op and len(inputs) == len(node.inputs):
            for nodes in (node.inputs, node.inputs[::-1])[: 1 + (op in _COMMUTATIVE)]:
                yield from _all_match(inputs, nodes, found)


def _all_match(patterns: list[Any], nodes: tuple[Node, ...], found: Found) -> Iterator[Found]:
    if not patterns:
        yield found
        return
    for so_far in _matches(patterns[0], nodes[0], found):
        yield from _all_match(patterns[1:], nodes[1:], so_far)

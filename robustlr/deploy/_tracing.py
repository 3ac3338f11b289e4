"""Traces a model for inputs of any size along their free axes."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend import core

from robustlr._tree import named_leaves
from robustlr.models import native_pooling

BATCH = "batch"

Axes = Mapping[str, Mapping[int, str | None]]  # For each input, the names of its free axes by their places.


@dataclasses.dataclass(frozen=True)
class Traced:
    """A model with its weights as constants.

    Attributes:
        jaxpr: It takes `inputs` in their order.
        inputs: Their symbolic shapes, and their types in an ONNX file, which may be int64.
        outputs: A name for each of the jaxpr's.
        structure: How the model nests those.
    """

    jaxpr: core.ClosedJaxpr
    inputs: dict[str, jax.ShapeDtypeStruct]
    outputs: tuple[str, ...]
    structure: Any


def trace(model: Callable[..., Any], examples: Mapping[str, np.ndarray], axes: Axes) -> Traced:
    """`model` takes the examples in their order."""
    scope = jax.export.SymbolicScope()

    def symbolic(name: str, x: np.ndarray) -> jax.ShapeDtypeStruct:
        sizes = ", ".join(axes[name].get(axis) or str(size) for axis, size in enumerate(x.shape))
        dtype = x.dtype if x.dtype == np.int64 else jax.dtypes.canonicalize_dtype(x.dtype)
        return jax.ShapeDtypeStruct(jax.export.symbolic_shape(sizes, scope=scope), dtype)

    inputs = {name: symbolic(name, x) for name, x in examples.items()}
    batched = [0 if axes[name].get(0) == BATCH else None for name in examples]

    def alone(*arrays: jax.Array) -> Any:
        outputs = model(*(x if axis is None else x[None] for x, axis in zip(arrays, batched, strict=True)))
        return jax.tree.map(lambda y: y[0], outputs)

    with native_pooling():
        try:
            jaxpr, outputs = jax.make_jaxpr(model, return_shape=True)(*inputs.values())
        except Exception:  # The model needs its batch's size, as `len(x)` does. So it gets one example at a time.
            if 0 not in batched:
                raise
            jaxpr, outputs = jax.make_jaxpr(jax.vmap(alone, tuple(batched)), return_shape=True)(*inputs.values())
    names = [f"output_{path}" if path[:1].isdigit() or path in inputs else path for path in named_leaves(outputs)]
    return Traced(jaxpr, inputs, tuple(name or "logits" for name in names), jax.tree.structure(outputs))

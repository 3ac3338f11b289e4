"""Turns a model into each format's bytes, and into a function that runs those bytes."""

import dataclasses
import functools
import importlib.util
import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from robustlr._compile import jit
from robustlr._tree import PyTree
from robustlr.deploy._balance import balanced
from robustlr.deploy._tracing import Axes, Traced, trace
from robustlr.store import export_file
from robustlr.weights import factored

_TOLERANCE = 1e-3  # Of the largest output. It is for catching a wrong conversion, and accelerators round coarsely.
_COARSE_TOLERANCE = 5e-2
_MOST_BYTES = 2**31 - 2**24  # ONNX's and StableHLO's containers end at 2 GiB, and the operators need room too.


@dataclasses.dataclass(frozen=True)
class Program:
    """A model that is ready to be exported.

    Attributes:
        apply_fn: `apply_fn(params, state, *inputs)`, which need not be `factored`.
        original: The parameters that a file must agree with.
        params: Those in the form that ships.
        state: The model's other arrays.
        examples: The inputs by their names, on which each file is checked.
        axes: Their free axes.
        card: The contents of model.json.
        restore: The parameters and the state, from the arrays of a safetensors file.
        beside: Other files to write, by their names.
    """

    apply_fn: Callable[..., Any]
    original: PyTree
    params: PyTree
    state: PyTree
    examples: dict[str, np.ndarray]
    axes: Axes
    card: dict[str, Any]
    restore: Callable[[dict[str, np.ndarray]], tuple[PyTree, PyTree]]
    beside: dict[str, bytes] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def expected(self) -> list[np.ndarray]:
        with jax.default_matmul_precision("highest"):
            outputs = jit(factored(self.apply_fn))(self.original, self.state, *self.examples.values())
        return list(map(np.asarray, jax.tree.leaves(outputs)))

    def traced(self, params: PyTree) -> Traced:
        model = functools.partial(factored(self.apply_fn, convolutions="native"), params, self.state)
        return trace(model, self.examples, self.axes)


class File(NamedTuple):
    """`run` takes the inputs in their order, and gives a list of the outputs."""

    content: bytes
    run: Callable[..., Sequence[Any]]


def has_onnx() -> bool:
    return importlib.util.find_spec("jax2onnx") is not None


def require_onnx(what: str) -> None:
    if not has_onnx():
        raise ValueError(f"{what} needs an extra. In robustlr's folder, run: pip install '.[onnx]'")


def convert(program: Program, format: str, quantize: str = "none", threads: int | None = None) -> File:
    """The file, which has been run and agrees with the model. Only ONNX is quantised, and only it has `threads`."""
    try:
        if format == "onnx":
            return _to_onnx(program, quantize, threads)
        return _checked(program, _to_stablehlo(program) if format == "stablehlo" else _to_safetensors(program))
    except MemoryError:
        raise
    except Exception as failure:  # The converters raise many kinds.
        reason = str(failure) if isinstance(failure, _UnfitError) else f"{type(failure).__name__}: {failure}"
        raise ValueError(
            f"This model cannot be exported as {format} ({reason.splitlines()[0]:.300}). Nothing was written; choose "
            "the other formats with --format."
        ) from failure


class _UnfitError(Exception):
    """Says in plain words why a format cannot have the model."""


def _checked(program: Program, file: File, tolerance: float | None = None) -> File:
    if tolerance is None:
        floats = (a for a in jax.tree.leaves([program.params, program.examples, program.expected]) if _is_float(a))
        coarse = jax.default_backend() != "cpu" or any(array.dtype.itemsize < 4 for array in floats)
        tolerance = _COARSE_TOLERANCE if coarse else _TOLERANCE
    for found, expected in zip(file.run(*program.examples.values()), program.expected, strict=True):
        if found.shape != expected.shape:
            raise _UnfitError(f"its output would have the shape {found.shape} instead of {expected.shape}")
        found, expected = np.asarray(found, np.float32), expected.astype(np.float32)
        finite = np.isfinite(expected)  # A model may rule a class out with -inf.
        error = np.abs(found[finite] - expected[finite]).max(initial=0) / np.abs(expected[finite]).max(initial=1)
        if np.isnan(expected).any():
            raise _UnfitError("its outputs are not numbers")
        if not error <= tolerance or (found != expected)[~finite].any():
            raise _UnfitError(f"its outputs would be off by {error:.2g}")
    return file


def _is_float(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)


def _within_limit(traced: Traced, least_itemsize: int) -> Traced:
    arrays = [array for array in traced.jaxpr.consts if _is_float(array)]
    if (size := sum(array.size * max(array.dtype.itemsize, least_itemsize) for array in arrays)) > _MOST_BYTES:
        raise _UnfitError(f"its float weights take {size / 1e9:.1f} GB, and only safetensors holds more than 2.1 GB")
    return traced


def _to_safetensors(program: Program) -> File:
    content = export_file.encode(program.card, program.params, program.state)
    model = functools.partial(jax.jit(factored(program.apply_fn)), *program.restore(export_file.decode(content)))
    return File(content, lambda *inputs: jax.tree.leaves(model(*inputs)))


def _to_stablehlo(program: Program) -> File:
    traced = _within_limit(program.traced(program.params), 1)
    model = jax.jit(lambda *inputs: jax.tree.unflatten(traced.structure, core.jaxpr_as_fun(traced.jaxpr)(*inputs)))
    shapes = (jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in traced.inputs.values())
    content = jax.export.export(model, platforms=("cpu", "cuda", "rocm", "tpu"))(*shapes).serialize()
    call = jax.export.deserialize(content).call
    return File(bytes(content), lambda *inputs: jax.tree.leaves(call(*inputs)))


def _to_onnx(program: Program, quantize: str, threads: int | None) -> File:
    """The conversion is checked in floats. What eight bits then lose is for real inputs to tell."""
    from robustlr.deploy._onnx import conversion, int8

    def file(model: Any) -> File:
        card = json.dumps(program.card | {"quantize": quantize}, separators=(",", ":"))
        content = conversion.serialized(model, {export_file.METADATA_KEY: card})
        return File(content, conversion.runner(content, threads))

    params = balanced(program.params) if quantize == "int8" else program.params
    model = conversion.to_model(_within_limit(program.traced(params), 4))
    if quantize == "none":
        return _checked(program, file(model))
    _checked(program, file(model))
    return _checked(program, file(int8.quantized(model, list(program.examples.values()))), math.inf)

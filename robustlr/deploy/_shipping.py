"""The one file that a model ships as, in memory, so that a driver can measure the very bytes that it writes."""

import dataclasses
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from robustlr._checks import check_choice
from robustlr.deploy._finished_run import FinishedRun, example_input
from robustlr.deploy._folder import write_export
from robustlr.deploy._formats import Program, convert, has_onnx, require_onnx
from robustlr.deploy._onnx import LEAST_QUANTIZED
from robustlr.deploy._run_program import file_inputs, program_of
from robustlr.options import FORMATS, QUANTIZATIONS
from robustlr.runtime import as_path
from robustlr.weights import kernels, survey

_KERNEL_BYTES = {"none": 600, "int8": 1100}  # For its operators, or its entries in a header.
_CARD_BYTES = 2000


@dataclasses.dataclass(frozen=True)
class Shipment:
    """A model's file.

    Attributes:
        format: Which of `export`'s it has.
        content: Its bytes.
        apply: Runs those bytes on a batch of the `Network`'s own inputs, and waits for the outputs.
    """

    format: str
    content: bytes = dataclasses.field(repr=False)
    apply: Callable[[Any], np.ndarray] = dataclasses.field(repr=False)
    _program: Program = dataclasses.field(repr=False)

    def write(self, folder: str | os.PathLike[str]) -> Path:
        """Writes the file as `export` would, with model.json and a text model's tokenizer, and gives its path."""
        return write_export(as_path(folder), self._program, {self.format: self.content})[self.format]


def ship(
    run: FinishedRun, *, quantize: str = "none", format: str | None = None, threads: int | None = None
) -> Shipment:
    """Converts a model whose `params` are compact, and checks the result.

    Args:
        run: As `open_run` gives it, or will once it is stored.
        quantize: `"none"` or `"int8"`, which is for ONNX only.
        format: By default ONNX where its extra is installed, and else safetensors.
        threads: Those of onnxruntime. By default it takes one for each core.
    """
    check_choice("quantize", quantize, QUANTIZATIONS)
    format = format or ("onnx" if has_onnx() or quantize != "none" else "safetensors")
    check_choice("format", format, FORMATS if quantize == "none" else ("onnx",))
    if format == "onnx":
        require_onnx("ONNX" if quantize == "none" else f"--quantize {quantize}")
    program = program_of(run)
    file, names = convert(program, format, quantize, threads), list(program.examples)
    return Shipment(format, file.content, lambda x: np.asarray(file.run(*file_inputs(run, names, x))[0]), program)


class SizeEstimate(NamedTuple):
    """The file of a model with n parameters, once they are folded, takes about `fixed + per_parameter * n` bytes."""

    fixed: int
    per_parameter: int


def estimate_size(run: FinishedRun, *, quantize: str = "none") -> SizeEstimate:
    """For this model at any ranks, from its shapes alone.

    With int8, `fixed` has the scales, and three more bytes for each parameter that stays a float: those of biases,
    normalisations and small kernels.
    """
    check_choice("quantize", quantize, QUANTIZATIONS)
    usages = survey(run.network.infer, run.params, (run.state, example_input(run.description["data"])))
    layers = list(kernels(usages).values())
    fixed = _CARD_BYTES + _KERNEL_BYTES[quantize] * len(layers)
    if quantize == "none":
        return SizeEstimate(fixed + 4 * sum(leaf.size for leaf in jax.tree.leaves(run.state)), 4)
    large = [layer for layer in layers if math.prod(layer.shape) >= LEAST_QUANTIZED]
    floats = sum(math.prod(usage.shape) for usage in usages) - sum(math.prod(layer.shape) for layer in large)
    scales = sum(layer.layout.n_out + layer.layout.n_in * layer.is_table for layer in large)
    return SizeEstimate(fixed + 3 * floats + 4 * scales, 1)

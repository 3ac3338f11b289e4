"""Writes a finished model in forms that can be deployed."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from robustlr._tree import PyTree
from robustlr.deploy._finished_run import open_run
from robustlr.deploy._folder import check_is_free, write_export
from robustlr.deploy._formats import Program, convert, has_onnx, require_onnx
from robustlr.deploy._own_model import own_program
from robustlr.deploy._run_program import program_of
from robustlr.deploy._trained import fixed_grid
from robustlr.ode import is_fixed
from robustlr.options import FORMATS, ExportOptions, SolverOptions
from robustlr.runtime import as_path
from robustlr.store import RunFolder


def export(
    run: str | os.PathLike[str] | Callable[..., Any],
    out: str | os.PathLike[str] | None = None,
    *,
    formats: str | Sequence[str] | None = None,
    quantize: str | None = None,
    rk4_steps: int | None = None,
    params: PyTree = None,
    inputs: Any = None,
    axes: Mapping[str, Mapping[int, str | None]] | None = None,
) -> dict[str, Path]:
    """Writes a model at its exact ranks, for any batch size: `robustlr export` in Python.

    Each file is read back and run on some inputs before it is written, and refused unless it agrees with the model.
    For a run, model.json beside them has the class names and the preprocessing, and a text model's tokenizer is there.

    Args:
        run: A finished run folder, or your own `apply_fn(params, *inputs)` in inference mode.
        out: The folder to write to. By default `export` in the run's.
        formats: Among `"safetensors"`, `"stablehlo"` and `"onnx"`. By default all, but ONNX only with its extra.
        quantize: `"int8"` stores the ONNX file's weights in eight bits; the other formats keep floats. By default it
            is what the run was compressed with, and else `"none"`.
        rk4_steps: Replaces a neural ODE's solver, as in `load`. Only safetensors can hold an adaptive one.
        params: For an `apply_fn`, its parameters: dense, factorised or adapted. `load_params` reads them back.
        inputs: For an `apply_fn`, a tuple of example arguments. Each is an array or a dictionary of arrays. The files
            name an input after its argument or its key.
        axes: For an `apply_fn`, the axes of any size, as in `{"x": {1: "length"}}`. Axes of one name have one size.
            Each input's first is `"batch"`, unless it gets another name here, or None for a fixed size.

    Returns:
        The path of each format's file.

    Examples:
        >>> from robustlr import training
        >>> config = training.Config(model="convnet", method="dense", epochs=2, attack_examples=0)
        >>> report = training.train(config, "runs/digits", progress=False)
        >>> training.export("runs/digits", formats="safetensors")["safetensors"].name
        'model.safetensors'

        Your own model:

        >>> w, x = jnp.ones((4, 2)), jnp.ones((1, 4))
        >>> file = training.export(lambda w, x: x @ w, "own", params=w, inputs=(x,), formats="stablehlo")["stablehlo"]
        >>> jax.export.deserialize(bytearray(file.read_bytes())).call(jnp.ones((7, 4))).shape
        (7, 2)
    """
    options = ExportOptions(format=formats, quantize=quantize, rk4_steps=rk4_steps)  # type: ignore[arg-type]
    formats = _chosen(options)
    if callable(run):
        if out is None or params is None or inputs is None:
            raise TypeError("An apply_fn needs a folder and more, as in export(apply_fn, out, params=p, inputs=(x,)).")
        options.refuse(["rk4_steps"], "is for a run. Give your own model its solver yourself.")
        program, folder = own_program(run, params, inputs, axes), as_path(out)
    else:
        if not (params is None and inputs is None and axes is None):
            raise TypeError(f"params, inputs and axes go with an apply_fn. The run {str(run)!r} has its own.")
        program, folder = _opened(run, formats, rk4_steps), as_path(run) / "export" if out is None else as_path(out)
        quantize = quantize or quantization_of(run)
    check_is_free(folder, program)
    contents = {name: convert(program, name, quantize or "none").content for name in formats}
    return write_export(folder, program, contents)


def quantization_of(run: str | os.PathLike[str]) -> str:
    """What a finished run's ONNX file has unless `export` is told otherwise."""
    return (RunFolder(run).read_json("run.json") or {"config": {}})["config"].get("quantize") or "none"


def _chosen(options: ExportOptions) -> list[str]:
    names = list(dict.fromkeys(options.format or [name for name in FORMATS if name != "onnx" or has_onnx()]))
    if options.quantize not in (None, "none"):
        if options.format and "onnx" not in names:
            raise ValueError(f"--quantize {options.quantize} applies only to ONNX. Add onnx to --format.")
        require_onnx(f"--quantize {options.quantize}")
    if "onnx" in names:
        require_onnx("ONNX")
    return names


def _opened(run: str | os.PathLike[str], formats: list[str], rk4_steps: int | None) -> Program:
    opened = open_run(run, fixed_grid(rk4_steps))
    config = opened.description["config"]
    if rk4_steps is not None:
        config |= dict.fromkeys(SolverOptions.names()) | {"solver": "rk4", "solver_steps": rk4_steps}
    if not is_fixed(solver := config["solver"] or "rk4") and formats != ["safetensors"]:
        raise ValueError(
            f"The adaptive solver {solver} can be exported only with --format safetensors. For the other formats, "
            "replace it by a fixed grid, as with --rk4-steps 8."
        )
    return program_of(opened)

"""Writes a finished model in forms that can be deployed."""

import functools
import importlib.util
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import core

from robustlr.deploy._trained import fixed_grid, open_run
from robustlr.models import Network, native_pooling
from robustlr.ode import is_fixed
from robustlr.options import FORMATS, MODEL_OPTIONS, ExportOptions, SolverOptions
from robustlr.runtime import as_path, locked
from robustlr.store import digest, export_file, write_whole
from robustlr.weights import factored, fold, survey

_DATA_FACTS = "input_shape", "bounds", "preprocessing", "task", "classes", "target"
_TOLERANCE = 1e-3  # Of the largest logit. It is for catching a wrong conversion, and accelerators round coarsely.

Model = Callable[[Any], Any]


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    formats: str | Sequence[str] | None = None,
    rk4_steps: int | None = None,
) -> dict[str, Path]:
    """Writes a run's model at its exact ranks, for any batch size: `robustlr export` in Python.

    Each file is read back and run on some inputs before it is written, and refused unless it agrees with the model.
    model.json beside them has the class names and the preprocessing, as do the safetensors and ONNX files' metadata.

    Args:
        run: A finished run folder.
        out: The folder to write to. By default `export` in the run's.
        formats: Among `"safetensors"`, `"stablehlo"` and `"onnx"`. By default all, but ONNX only with its extra.
        rk4_steps: Replaces a neural ODE's solver, as in `load`. Only safetensors can hold an adaptive one.

    Returns:
        The path of each format's file.

    Examples:
        >>> from robustlr import training
        >>> config = training.Config(model="convnet", method="dense", epochs=2, attack_examples=0)
        >>> report = training.train(config, "runs/digits", progress=False)
        >>> training.export("runs/digits", formats="safetensors")["safetensors"].name
        'model.safetensors'
    """
    formats = _chosen(ExportOptions(format=formats, rk4_steps=rk4_steps).format)  # type: ignore[arg-type]
    description, network, params, state = open_run(run, fixed_grid(rk4_steps))
    if rk4_steps is not None:
        description["config"] |= dict.fromkeys(SolverOptions.names()) | {"solver": "rk4", "solver_steps": rk4_steps}
    if not is_fixed(solver := description["config"]["solver"] or "rk4") and formats != ["safetensors"]:
        raise ValueError(
            f"The adaptive solver {solver} can be exported only with --format safetensors. For the other formats, "
            "replace it by a fixed grid, as with --rk4-steps 8."
        )
    shape = tuple(description["data"]["input_shape"])
    x = np.random.default_rng(0).random((3, *shape), np.float32)
    folded = fold(params, survey(network.infer, params, (state, x[:1])))
    card = _card(description, digest([params, state]), folded)
    folder = as_path(run) / "export" if out is None else as_path(out)
    _check_is_free(folder, card)

    with jax.default_matmul_precision("highest"):
        expected = np.asarray(jax.jit(factored(network.infer))(params, state, x))
    traced = functools.cache(
        lambda: _for_any_batch(factored(network.infer, convolutions="native"), folded, state, shape)
    )
    writers: dict[str, Callable[[], tuple[bytes, Model]]] = {
        "safetensors": lambda: _to_safetensors(card, network, folded, state),
        "stablehlo": lambda: _to_stablehlo(traced()),
        "onnx": lambda: to_onnx(traced(), {export_file.METADATA_KEY: json.dumps(card)}),
    }
    contents = {name: _checked(name, writers[name], x, expected) for name in formats}
    with locked(folder, "--out"):
        write_whole(folder / "model.json", (json.dumps(card, indent=2) + "\n").encode())
        for name, content in contents.items():
            write_whole(folder / f"model.{name}", content)
    return {name: folder / f"model.{name}" for name in formats}


def has_onnx() -> bool:
    return importlib.util.find_spec("jax2onnx") is not None


def _chosen(formats: Sequence[str] | None) -> list[str]:
    if formats is None:
        return [name for name in FORMATS if name != "onnx" or has_onnx()]
    names = list(dict.fromkeys(formats))
    if "onnx" in names and not has_onnx():
        raise ValueError("ONNX needs an extra. In robustlr's folder, run: pip install '.[onnx]'")
    return names


def _card(description: dict[str, Any], weights: str, folded: Any) -> dict[str, Any]:
    """What a user of the files needs, and nothing about where the data was."""
    return {
        "format_version": export_file.FORMAT_VERSION,
        "architecture": description["architecture"],
        "model_seed": description["model_seed"],
        "config": {name: description["config"][name] for name in MODEL_OPTIONS},
        "data": {name: description["data"][name] for name in _DATA_FACTS},
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(folded)),
        "weights_sha256": weights,
    }


def _check_is_free(folder: Path, card: dict[str, Any]) -> None:
    """Refuses to overwrite anything but an export of the same model."""
    if not (taken := [path for name in ("json", *FORMATS) if (path := folder / f"model.{name}").exists()]):
        return
    try:
        stored = json.loads((folder / "model.json").read_bytes())
        ours, alike = (stored[name] == card[name] for name in ("weights_sha256", "config"))
    except (OSError, ValueError, KeyError, TypeError):
        ours = alike = False
    if not ours:
        raise ValueError(f"{str(taken[0])!r} exists, and is no export of this model. Choose another --out.")
    if not alike:
        raise ValueError(f"{str(folder)!r} holds this model with another solver. Choose another --out.")


def _for_any_batch(infer: Callable[..., Any], params: Any, state: Any, shape: tuple[int, ...]) -> core.ClosedJaxpr:
    def model(x: jax.Array) -> jax.Array:
        return infer(params, state, x)

    batch = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *shape), "float32")
    with native_pooling():
        try:
            return jax.make_jaxpr(model)(batch)
        except Exception:  # The model needs its batch's size, as `len(x)` does. So it gets one example at a time.
            return jax.make_jaxpr(jax.vmap(lambda example: model(example[None])[0]))(batch)


def _to_safetensors(card: dict[str, Any], network: Network, params: Any, state: Any) -> tuple[bytes, Model]:
    content = export_file.encode(card, params, state)
    stored = export_file.fill(network, tuple(card["data"]["input_shape"]), export_file.decode(content))
    return content, functools.partial(jax.jit(factored(network.infer)), *stored)


def _to_stablehlo(traced: core.ClosedJaxpr) -> tuple[bytes, Model]:
    (inputs,) = traced.in_avals
    model = jax.jit(lambda x: core.jaxpr_as_fun(traced)(x)[0])
    batch = jax.ShapeDtypeStruct(inputs.shape, inputs.dtype)  # type: ignore[attr-defined]
    content = jax.export.export(model, platforms=("cpu", "cuda", "rocm", "tpu"))(batch).serialize()
    return bytes(content), jax.export.deserialize(content).call


def _checked(name: str, write: Callable[[], tuple[bytes, Model]], x: np.ndarray, expected: np.ndarray) -> bytes:
    remedy = "Nothing was written; choose the other formats with --format."
    try:
        content, model = write()
        error = np.abs(np.asarray(model(x)) - expected).max() / max(np.abs(expected).max(), 1)
    except Exception as failure:  # The converters raise many kinds.
        reason = f"{type(failure).__name__}: {failure}".splitlines()[0]
        raise ValueError(f"This model cannot be exported as {name} ({reason:.300}). {remedy}") from failure
    if not error <= (_TOLERANCE if jax.default_backend() == "cpu" else 50 * _TOLERANCE):
        raise ValueError(f"As {name}, this model's logits would be off by {error:.2g}. {remedy}")
    return content

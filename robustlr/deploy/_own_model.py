"""A user's own function and parameters as a model to export, and the way back from its safetensors file."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from robustlr._checks import check_not_a_module
from robustlr._tree import PyTree, is_array, named_leaves
from robustlr.deploy._formats import Program
from robustlr.deploy._tracing import BATCH, Axes
from robustlr.optim import compact
from robustlr.runtime import as_path
from robustlr.store import digest, export_file
from robustlr.weights import Folded, densify, fold, is_structured, merge_adapters, stands_in, survey


def own_program(apply_fn: Callable[..., Any], params: PyTree, inputs: Any, axes: Axes | None) -> Program:
    check_not_a_module(params)
    if others := [path for path, leaf in named_leaves(params).items() if not is_array(leaf)]:
        raise TypeError(f"params must hold only arrays, and {others[0]!r} is none. Let apply_fn close over it.")
    arguments = inputs if isinstance(inputs, tuple) else (inputs,)
    examples, structure = _named(apply_fn, arguments), jax.tree.structure(arguments)

    def flat(params: PyTree, state: None, *arrays: jax.Array) -> Any:
        return apply_fn(params, *jax.tree.unflatten(structure, arrays))

    merged = merge_adapters(compact(params))
    folded = fold(merged, usages := survey(flat, merged, (None, *map(jnp.asarray, examples.values()))))
    weights = named_leaves({"params": folded}, is_structured).items()
    card = {
        "format_version": export_file.FORMAT_VERSION,
        "inputs": list(examples),
        "layouts": {path: dataclasses.asdict(w.layout) for path, w in weights if isinstance(w, Folded)},
        "slicing": {f"params/{u.path}".rstrip("/"): u.slicing for u in usages if any(u.slicing)},
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(folded)),
        "weights_sha256": digest(params),
    }
    free = _free_axes(examples, axes or {})
    return Program(flat, params, folded, None, examples, free, card, lambda a: (_filled(params, card, a), None))


def load_params(export: str | os.PathLike[str], like: PyTree) -> PyTree:
    """The parameters that `export(apply_fn, ...)` stored in safetensors, to be run by `robustlr.factored(apply_fn)`.

    They are for inference. To go on training, store the parameters with `save` instead.

    Args:
        export: The folder that `export` wrote, or its model.safetensors.
        like: The model's parameters, dense or not. Only their nesting, shapes and types count, so the result of
            `jax.eval_shape` will do.

    Examples:
        >>> from robustlr import training
        >>> params = {"kernel": robustlr.LowRank(U=jnp.eye(6, 1), S=jnp.array([[2.0]]), V=jnp.eye(3, 1))}
        >>> model, x = lambda params, x: x @ params["kernel"], jnp.ones((1, 6))
        >>> paths = training.export(model, "shipped", params=params, inputs=(x,), formats="safetensors")
        >>> stored = training.load_params("shipped", {"kernel": jax.ShapeDtypeStruct((6, 3), "float32")})
        >>> print(robustlr.factored(model)(stored, x))
        [[2. 0. 0.]]
    """
    check_not_a_module(like)
    path = as_path(export)
    card, arrays = export_file.read(file if (file := path / "model.safetensors").is_file() else path)
    if "layouts" not in card:
        raise ValueError(f"{str(path)!r} is the export of a run. Read it with training.load.")
    return _filled(like, card, arrays)


def _filled(like: PyTree, card: dict[str, Any], arrays: dict[str, np.ndarray]) -> PyTree:
    shapes = jax.tree.map(lambda w: jax.eval_shape(densify, w) if stands_in(w) else w, like, is_leaf=stands_in)
    return export_file.filled(
        export_file.with_stacks({"params": shapes}, card), export_file.stored_layouts(card), arrays
    )["params"]


def _named(apply_fn: Callable[..., Any], arguments: tuple[Any, ...]) -> dict[str, np.ndarray]:
    """Each array has the name of its argument or, within a dictionary, its key."""
    try:
        parameters = list(inspect.signature(apply_fn).parameters.values())[1:]
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += ["x"] if len(arguments) == 1 else [f"x{index}" for index in range(len(names), len(arguments))]
    found: list[tuple[str, str, Any]] = []
    for name, argument in zip(names, arguments, strict=False):
        for path, leaf in named_leaves(argument).items():
            if not isinstance(leaf, jax.Array | np.ndarray) or (
                not jnp.issubdtype(leaf.dtype, jnp.number) and leaf.dtype != bool
            ):
                raise TypeError(
                    f"inputs must be a tuple of example arrays or of dictionaries of them, and {name} has "
                    f"{leaf!r:.40}. Let apply_fn close over flags and keys."
                )
            full = f"{name}_{path}".replace("/", "_") if path else name
            found.append((path if path.isidentifier() else full, full, np.asarray(leaf)))
    if not found or not all(leaf.size for *_, leaf in found):
        raise ValueError("inputs must hold at least one example, such as inputs=(x[:2],).")
    is_unique = len({short for short, *_ in found}) == len(found)
    return {short if is_unique else full: leaf for short, full, leaf in found}


def _free_axes(examples: dict[str, np.ndarray], marked: Axes) -> Axes:
    example = "{" + repr(next(iter(examples))) + ": {1: 'length'}}"
    if not isinstance(marked, Mapping) or not all(isinstance(each, Mapping) for each in marked.values()):
        raise TypeError(f"axes must name the free axes of each input, as in {example}; got {marked!r:.80}.")
    if unknown := [name for name in marked if name not in examples]:
        raise ValueError(f"axes has {unknown[0]!r}, but the inputs are named {', '.join(examples)}.")
    axes: dict[str, dict[int, str]] = {}
    sizes: dict[str, int] = {}
    for name, x in examples.items():
        own = ({0: BATCH} if x.ndim else {}) | dict(marked.get(name, {}))
        axes[name] = {axis: label for axis, label in own.items() if label is not None}
        for axis, label in axes[name].items():
            if axis not in range(x.ndim) or not (isinstance(label, str) and label.isidentifier()):
                raise ValueError(f"axes[{name!r}] must give a word for axes below {x.ndim}, got {axis!r}: {label!r}.")
            if sizes.setdefault(label, x.shape[axis]) != x.shape[axis]:
                raise ValueError(
                    f"Axis {axis} of {name} has {x.shape[axis]} entries, but {label!r} has {sizes[label]} elsewhere. "
                    f"Give it another name, or None for a fixed size, as in axes={{{name!r}: {{{axis}: None}}}}."
                )
    return axes

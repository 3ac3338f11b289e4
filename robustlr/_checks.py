"""Checks on arguments. Traced values pass unchecked, since they have no value yet."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend import core

from robustlr._tree import PyTree

Scalar = float | jax.Array  # An option that may be traced.

# True while a private gradient is traced. An error or a warning at run time would then tell of a row in its batch.
on_private_rows = jax.make_user_context(default_value=False)


def is_concrete(*trees: PyTree) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(trees))


def check_number(name: str, value: Any, *, low: float = 0, below: float = math.inf, positive: bool = False) -> None:
    """Requires `low <= value < below`, and `value > 0` if `positive`."""
    if not is_concrete(value):
        return
    if np.ndim(value) or np.asarray(value).dtype.kind not in "iufV":
        raise TypeError(f"{name} must be a number, got {value!r}.")
    if not low <= float(value) < below or (positive and float(value) <= 0):
        expected = "above 0" if positive else f"at least {low:g}"
        expected += f" and below {below:g}" if math.isfinite(below) else " and finite"
        raise ValueError(f"{name} must be {expected}, got {value}.")


def check_integer(name: str, value: Any, *, low: int = 1, most: float = math.inf) -> None:
    if not is_concrete(value):
        return
    if type(value) is not int and (np.ndim(value) or np.asarray(value).dtype.kind not in "iu"):
        raise TypeError(f"{name} must be a whole number, got {value!r}.")
    if value < low:
        raise ValueError(f"{name} must be at least {low}, got {value}.")
    if int(value) > most:
        raise ValueError(f"{name} must be at most {most:,}, got {int(value):,}.")


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")


def checked_pattern(name: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, TypeError) as error:
        raise ValueError(f"{name} must be a valid regular expression, got {pattern!r}: {error}.") from None


def _is_flax(node: Any, *names: str) -> bool:
    """`isinstance` by class name, as the core does not import Flax."""
    return any(c.__module__.startswith("flax.") and c.__name__ in names for c in type(node).__mro__)


def check_not_a_module(params: PyTree) -> None:
    if _is_flax(params, "Module"):
        raise TypeError(
            f"params must be a pytree of arrays, got the Flax module {type(params).__name__}, whose "
            "statistics and dropout keys would never advance. Use robustlr.models.Factored(module, x, "
            "rank=...), or pass the parameters from nnx.split(module, nnx.Param, ...)."
        )


def check_trainable(params: PyTree) -> None:
    """Refuses trees that hold state, which an optimizer would silently train."""
    check_not_a_module(params)
    _check_no_collections(params, outermost=True)

    def is_state(node: Any) -> bool:
        return _is_flax(node, "BatchStat", "RngState")

    if any(map(is_state, jax.tree.leaves(params, is_leaf=is_state))):
        raise ValueError(
            "params must hold only what is trained, got NNX state with BatchNorm statistics or random keys. "
            "Separate them with nnx.split(model, nnx.Param, ...)."
        )


def _check_no_collections(node: PyTree, *, outermost: bool = False) -> None:
    """Deeper in a tree, "params" may be any layer's name, so only Linen's own collections count there."""
    if isinstance(node, Mapping) and "params" in node:
        others = [key for key, value in node.items() if key != "params" and isinstance(value, Mapping)]
        if others and (outermost or {"batch_stats", "cache"} & set(others)):
            raise ValueError(
                f"params must hold only what is trained, got a Linen variables dict with {others}. "
                "Pass variables['params'], and give the other collections to apply_fn as an argument."
            )
    if isinstance(node, Mapping | list | tuple):
        for child in node.values() if isinstance(node, Mapping) else node:
            _check_no_collections(child)


def draws_noise(fn: Callable[..., Any], *args: Any) -> bool:
    def search(jaxpr: core.Jaxpr) -> bool:
        return any(
            eqn.primitive.name == "random_bits" or any(map(search, core.jaxprs_in_params(eqn.params)))
            for eqn in jaxpr.eqns
        )

    return search(jax.make_jaxpr(fn)(*args).jaxpr)

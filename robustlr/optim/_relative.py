"""Makes an optimizer blind to the scale at which each kernel happens to be stored."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from robustlr._checks import Scalar, check_integer, check_number
from robustlr._linalg import widen
from robustlr._tree import PyTree, layer_paths, layer_shape, over_layers, replace_leaves, stored_leaves
from robustlr.optim._preconditions import trained_factors
from robustlr.weights import Factors, is_structured

_EMPTY = 1e-4  # Below this multiple of He's norm, a kernel was meant to start at zero, and has no scale to go by.
_IN_OWN_UNITS = "curvature", "value_fn", "grad_fn"


class RelativeState(NamedTuple):
    """The state of `relative`."""

    units: dict[str, jax.Array]  # What each kernel is divided by.
    inner_state: optax.OptState


def relative(
    inner: optax.GradientTransformation, *, scale: Scalar = 1.0, outputs: Mapping[str, int] | None = None
) -> optax.GradientTransformationExtraArgs:
    """Lets `inner` see every kernel as if it had started at one common scale.

    Before BatchNorm a kernel's scale is arbitrary. Adam's steps ignore it and `dlrt`'s regulariser grows with its
    square, so one rate and one `beta` would mean something else in each layer and checkpoint. Here `inner` gets each
    kernel in a unit that `init` fixes. Training is then the same, rounding aside, however the kernels were rescaled.

    Args:
        inner: Any first-order Optax optimizer. Put `dlrt` and clipping inside, so that they are covered too.
        scale: The norm that each kernel seems to start at, as a multiple of He's, which is the root of twice its
            outputs. A larger one moves the kernels less, and leaves other parameters their full steps.
        outputs: Dense kernels to cover beside the factorised ones, by path, each with its number of outputs. Leave
            out any that is new, such as a classifier, as it would stay as small as it began. One of zeros is skipped.

    Returns:
        An Optax transform, which hands extra arguments on to `inner`.

    Examples:
        Two kernels, one a hundred times the other, move by the same share:

        >>> params = {"small": jnp.ones((2, 2)), "large": 100 * jnp.ones((2, 2))}
        >>> optimizer = robustlr.optim.relative(optax.adam(0.1), outputs={"small": 2, "large": 2})
        >>> updates, _ = optimizer.update(params, optimizer.init(params), params)
        >>> [round(float(updates[name][0, 0]), 2) for name in ("small", "large")]
        [-0.1, -10.0]
    """
    if not isinstance(inner, optax.GradientTransformation):
        raise TypeError(f"inner must be an Optax optimizer such as optax.adamw(1e-3), got {inner!r}.")
    check_number("scale", scale, positive=True)
    inner = optax.with_extra_args_support(inner)

    def init(params: PyTree) -> RelativeState:
        leaves, unit = stored_leaves(params, is_structured), functools.partial(_unit, scale=scale)
        units = {
            path: over_layers(unit, path)(leaves[path], count) for path, count in _kernels(params, outputs).items()
        }
        return RelativeState(units, inner.init(_converted(jnp.divide, params, units)))

    def update(
        grads: PyTree, state: RelativeState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, RelativeState]:
        if params is None:
            raise ValueError("relative needs the parameters: call update(grads, state, params).")
        for name in (name for name in _IN_OWN_UNITS if extra.get(name) is not None):
            raise ValueError(f"relative cannot convert {name}. Use that optimizer without it.")
        seen = _converted(jnp.divide, params, state.units)
        steps, inner_state = inner.update(
            _converted(jnp.multiply, grads, state.units), state.inner_state, seen, **extra
        )
        updates = _converted(jnp.multiply, steps, state.units)
        return _cancelling(updates, params, steps, seen), RelativeState(state.units, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _kernels(params: PyTree, outputs: Mapping[str, int] | None) -> dict[str, np.ndarray]:
    """The outputs of each kernel, or of each layer of a joined stack."""
    weights = trained_factors(params)
    if outputs is None and not weights:
        raise ValueError("No kernel is factorised, so name the trained ones: outputs={path: its outputs, ...}.")
    leaves, outputs = stored_leaves(params, is_structured), {} if outputs is None else outputs
    dense = {path for path, x in leaves.items() if not is_structured(x) and jnp.ndim(x) > 1}
    found = dense | {layer for path, weight in weights.items() for layer in layer_paths(path, weight)}
    if not isinstance(outputs, Mapping) or not outputs.keys() <= found:
        raise ValueError(f"outputs must map paths of kernels, from {sorted(found)}, to numbers; got {outputs!r}.")
    for path, count in outputs.items():
        check_integer(f"outputs[{path!r}]", count)
    counts = {path: np.asarray(count) for path, count in outputs.items() if path in dense}
    for path, weight in weights.items():
        own = [outputs.get(layer, weight.V.shape[-2]) for layer in layer_paths(path, weight)]
        counts[path] = np.reshape(own, layer_shape(path, weight))
    return counts


def _unit(kernel: Any, outputs: np.ndarray, scale: Scalar) -> jax.Array:
    entries = widen(kernel.S if isinstance(kernel, Factors) else kernel)
    over_he = jnp.sqrt(jnp.sum(jnp.square(entries)) / (2 * outputs))
    return jnp.where(over_he < _EMPTY, 1, over_he / scale)


def _converted(by: Callable[[jax.Array, jax.Array], jax.Array], tree: PyTree, units: dict[str, jax.Array]) -> PyTree:
    """Of a factorised kernel only the core has a scale."""

    def convert(leaf: Any, unit: jax.Array) -> Any:
        if isinstance(leaf, Factors):
            return dataclasses.replace(leaf, S=convert(leaf.S, unit))
        return by(leaf, jnp.expand_dims(unit, range(unit.ndim, leaf.ndim))).astype(leaf.dtype)

    leaves = stored_leaves(tree, is_structured)
    if missing := units.keys() - leaves.keys():
        raise ValueError(f"state was made for other parameters: these have no {min(missing)!r}. Call init again.")
    return replace_leaves(tree, {path: convert(leaves[path], unit) for path, unit in units.items()}, is_structured)


def _cancelling(updates: PyTree, params: PyTree, steps: PyTree, seen: PyTree) -> PyTree:
    """Where a truncation empties an entry of a core, it must become zero despite the rounding of both conversions."""
    weights, steps, seen = map(trained_factors, (params, steps, seen))
    exact = {
        path: dataclasses.replace(update, S=jnp.where(steps[path].S == -seen[path].S, -weights[path].S, update.S))
        for path, update in trained_factors(updates).items()
    }
    return replace_leaves(updates, exact, is_structured)

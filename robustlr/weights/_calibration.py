"""Data-aware factors: each layer is fitted to the dense model's outputs, given the compressed layers before it.

This is the library's own derivation, not part of the RobustDLRT paper. Moments are not centred, so layers
keep their mean output, and biases and BatchNorm statistics stay valid. Where the data say little, the fit falls
back to the plain SVD.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from robustlr._checks import is_concrete
from robustlr._linalg import mode_svd, orthonormalize, precise, svd, widen
from robustlr._tree import PyTree, is_array, over_arrays, replace_leaves
from robustlr.weights._input_moments import damped_root, effective_count, row_weights, weighted
from robustlr.weights._lowrank import Factors, Ranks, assemble
from robustlr.weights._rewriter import intercept
from robustlr.weights._site import Site
from robustlr.weights._structured import is_structured

_CORE_RIDGE = 1e-2  # The smallest ridge in the fit of a core, as a share of the mean eigenvalue.
_STRAY = 100  # Weighted rows with a larger squared length are dropped. In the dense model none exceeds 1.


def calibration_inputs(calibration: Any, inputs: Sequence[Any]) -> tuple[Any, ...]:
    """The model's arguments with the calibration data in place."""
    if isinstance(calibration, tuple):
        if len(calibration) != len(inputs):
            raise ValueError(f"calibration must replace all {len(inputs)} inputs, got {len(calibration)}.")
        data = calibration
    elif is_array(calibration):
        shapes = [x.shape if is_array(x) else None for x in inputs]
        places = [i for i, shape in enumerate(shapes) if shape and shape[1:] == calibration.shape[1:]]
        if len(places) != 1 or not calibration.size:
            raise ValueError(
                f"calibration must be a batch like exactly one input, got shape {calibration.shape} for inputs "
                f"of shapes {shapes}. Pass a tuple to replace all inputs."
            )
        data = tuple(calibration if i == places[0] else x for i, x in enumerate(inputs))
    else:
        raise TypeError(f"calibration must be an array or a tuple of inputs, got {type(calibration).__name__}.")
    for leaf in filter(is_array, jax.tree.leaves(data)):
        if isinstance(leaf, jax.ShapeDtypeStruct):
            raise TypeError("calibration needs arrays for all inputs, got a shape. Pass them all as a tuple.")
        if is_concrete(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating) and not np.isfinite(leaf).all():
            raise ValueError("calibration must be finite, got NaN or infinity. Remove those examples.")
    return data


class _Target(NamedTuple):
    """What the dense model's pass leaves for the fit of one layer."""

    weights: jax.Array  # One for each row of the input; see `row_weights`.
    V: jax.Array
    outputs: jax.Array  # The dense outputs for the weighted rows, as coordinates in V.
    nonfinite: jax.Array


def calibrate(
    apply_fn: Callable[..., Any],
    params: PyTree,
    inputs: Sequence[Any],
    ranks: dict[str, Ranks],
    settled: dict[str, Factors],
    stacks: Collection[str],
) -> tuple[dict[str, Factors], dict[str, jax.Array]]:
    """Fits the kernels named in `ranks`, in two forward passes.

    `settled` holds those already factorised, and `stacks` names the arrays whose layers are among `ranks`. Beside the
    factors comes the number of each kernel's rows that were left out as not finite.
    """

    def both_passes(params: PyTree, settled: dict[str, Factors], *inputs: Any) -> Any:
        targets: dict[str, _Target] = {}
        fitted: dict[str, Factors] = {}

        def record(site: Site, x: jax.Array, weight: Any) -> jax.Array:
            site = dataclasses.replace(site, convolutions="auto")
            if site.path is not None and site.path in ranks:
                targets[site.path] = _target(site, x, weight, ranks[site.path][1])
            return site.apply(x, site.layout.to_standard(weight))

        def fit(site: Site, x: jax.Array, weight: Any) -> jax.Array:
            site = dataclasses.replace(site, convolutions="auto")
            if site.path is not None and site.path in ranks:
                weight = fitted[site.path] = _fit(site, x, weight, ranks[site.path][0], targets[site.path])
            return weight._apply(site, x) if is_structured(weight) else site.apply(x, site.layout.to_standard(weight))

        options: dict[str, Any] = {"keep_remat": False, "unroll": {*ranks, *stacks}}
        intercept(apply_fn, record, **options)(params, *inputs)
        intercept(apply_fn, fit, **options)(replace_leaves(params, settled), *inputs)
        return fitted, {path: target.nonfinite for path, target in targets.items()}

    return over_arrays(jax.jit, both_passes, params, settled, *inputs)


@precise
def _target(site: Site, x: jax.Array, parameter: jax.Array, rank: int) -> _Target:
    """The output basis: the kernel's leading right singular vectors, in the damped metric of its inputs."""
    weights, nonfinite = row_weights(x)
    x, kernel = weighted(x, weights), site.layout.to_standard(widen(parameter))
    root, ridge = damped_root(x)
    y = dataclasses.replace(site, dtype=x.dtype, precision=None, accumulator=None).apply(x, kernel)
    y = y.reshape(-1, y.shape[-1])
    # Both branches decompose a square root of the outputs' second moment. In the moment itself, one channel that is
    # 1e4 times the usual size would round all the others away.
    if site.layout.window:
        positions = len(y) / weights.size
        missed = jnp.sqrt(positions * ridge) * kernel.reshape(-1, kernel.shape[-1])
        V = mode_svd(jnp.concatenate([y, missed]), -1)[0][:, :rank]
    else:
        V = svd(root.T @ kernel)[2][:rank].T
    return _Target(weights, V, y @ V, nonfinite)


@precise
def _fit(site: Site, x: jax.Array, parameter: jax.Array, rank: int, target: _Target) -> Factors:
    x = weighted(x, target.weights)
    # The compressed layers before may overflow where the dense ones do not, or route an outlier here.
    sound = jnp.sum(jnp.square(x), -1, keepdims=True) < _STRAY
    x = jnp.where(sound, x, 0)
    U, prior = _input_side(x, site.layout.to_standard(widen(parameter)) @ target.V, rank)
    # Ridge regression towards the prior, which decides the directions that the data leave open.
    rows = jnp.where(site.patches(~sound).any(-1, keepdims=True), 0, site.patches(x @ U))
    residuals = target.outputs - rows @ prior.reshape(-1, prior.shape[-1])
    correction = _ridge_regression(rows, residuals)
    return assemble(U, prior + correction.reshape(prior.shape), target.V, site.layout, parameter.dtype)


def _ridge_regression(rows: jax.Array, targets: jax.Array) -> jax.Array:
    """Least squares, held back the more the fewer rows there are for each direction that they spread over."""
    gram = rows.T @ rows
    total = jnp.trace(gram)
    directions = 1 / jnp.sum(jnp.square(gram / total))
    ridge = jnp.where(total > 0, total / len(gram) * (_CORE_RIDGE + directions / effective_count(rows)), 1)
    return jnp.linalg.solve(gram + ridge * jnp.eye(len(gram), dtype=gram.dtype), rows.T @ targets)


def _input_side(x: jax.Array, kernel: jax.Array, rank: int) -> tuple[jax.Array, jax.Array]:
    """The input basis and the core that keep most of `kernel`'s output: its SVD in the damped metric of `x`."""
    if kernel.ndim == 2:  # A matrix already has that rank, so its own column space loses nothing.
        U = orthonormalize(kernel)
        return U, U.T @ kernel
    root, _ = damped_root(x)
    whitened = root.T @ kernel
    kept = mode_svd(whitened, -2)[0][:, :rank]
    directions = jax.scipy.linalg.solve_triangular(root.T, kept)
    U = orthonormalize(directions)
    return U, (U.T @ directions) @ kept.T @ whitened

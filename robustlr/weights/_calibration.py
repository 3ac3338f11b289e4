"""Data-aware factors: each layer is fitted to the dense model's outputs, given the compressed layers before it.

This is the library's own derivation, not part of the RobustDLRT paper. Moments are not centred, so layers
keep their mean output, and biases and BatchNorm statistics stay valid.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from robustlr._checks import is_concrete
from robustlr._linalg import mode_svd, orthonormalize, precise, project, widen
from robustlr._tree import PyTree, is_array, over_arrays, replace_leaves
from robustlr.weights._lowrank import Factors, Ranks, assemble
from robustlr.weights._rewriter import intercept
from robustlr.weights._site import Site
from robustlr.weights._structured import is_structured

# Ridges, as shares of the mean eigenvalue.
_INPUT_RIDGE = 1e-3
_CORE_RIDGE = 1e-2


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


def calibrate(
    apply_fn: Callable[..., Any],
    params: PyTree,
    inputs: Sequence[Any],
    ranks: dict[str, Ranks],
    settled: dict[str, Factors],
) -> dict[str, Factors]:
    """Fits the kernels named in `ranks`, in two forward passes; `settled` holds those already factorised."""

    def both_passes(params: PyTree, settled: dict[str, Factors], *inputs: Any) -> dict[str, Factors]:
        outputs: dict[str, tuple[jax.Array, jax.Array]] = {}
        fitted: dict[str, Factors] = {}

        def record(site: Site, x: jax.Array, weight: Any) -> jax.Array:
            site = dataclasses.replace(site, convolutions="auto")
            y = site.apply(x, site.layout.to_standard(weight))
            if site.path is not None and site.path in ranks:
                outputs[site.path] = _principal_outputs(y, ranks[site.path][1])
            return y

        def fit(site: Site, x: jax.Array, weight: Any) -> jax.Array:
            site = dataclasses.replace(site, convolutions="auto")
            if site.path is not None and site.path in ranks:
                weight = fitted[site.path] = _fit(site, x, weight, ranks[site.path][0], *outputs[site.path])
            return weight._apply(site, x) if is_structured(weight) else site.apply(x, site.layout.to_standard(weight))

        intercept(apply_fn, record, keep_remat=False)(params, *inputs)
        intercept(apply_fn, fit, keep_remat=False)(replace_leaves(params, settled), *inputs)
        return fitted

    return over_arrays(jax.jit, both_passes, params, settled, *inputs)


@precise
def _principal_outputs(y: jax.Array, rank: int) -> tuple[jax.Array, jax.Array]:
    """The output basis, and the dense outputs' coordinates in it."""
    rows = widen(y).reshape(-1, y.shape[-1])
    V = jnp.linalg.eigh(rows.T @ rows)[1][:, ::-1][:, :rank]
    return V, rows @ V


@precise
def _fit(site: Site, x: jax.Array, parameter: jax.Array, rank: int, V: jax.Array, targets: jax.Array) -> Factors:
    x = widen(x)
    kernel = site.layout.to_standard(widen(parameter))
    U = _input_basis(x.reshape(-1, x.shape[-1]), kernel @ V, rank)
    # Ridge regression towards the projected kernel, which decides the directions that the data leave open.
    prior = project(kernel, U, V)
    rows = site.patches(x @ U)
    residuals = targets - rows @ prior.reshape(-1, V.shape[1])
    correction = jnp.linalg.solve(_with_ridge(rows.T @ rows, _CORE_RIDGE), rows.T @ residuals)
    return assemble(U, prior + correction.reshape(prior.shape), V, site.layout, parameter.dtype)


def _input_basis(rows: jax.Array, kernel: jax.Array, rank: int) -> jax.Array:
    """The input directions that carry most of `kernel`'s output: its SVD in the metric of the data."""
    if kernel.ndim == 2:  # A matrix already has that rank, so its own column space loses nothing.
        return orthonormalize(kernel)
    variances, axes = jnp.linalg.eigh(_with_ridge(rows.T @ rows, _INPUT_RIDGE))
    whitened = jnp.einsum("ip,...io->...po", axes * jnp.sqrt(variances), kernel)
    return orthonormalize((axes / jnp.sqrt(variances)) @ mode_svd(whitened, -2)[0][:, :rank])


def _with_ridge(gram: jax.Array, share: float) -> jax.Array:
    mean = jnp.trace(gram) / len(gram)
    return gram + share * jnp.where(mean > 0, mean, 1) * jnp.eye(len(gram), dtype=gram.dtype)

"""Turns dense kernels, or only their shapes, into factors."""

import functools
import math
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from robustlr._checks import check_number, check_trainable, is_concrete
from robustlr._linalg import mode_svd, orthonormalize, precise, project, svd, widen
from robustlr._tree import PyTree, named_leaves, replace_leaves
from robustlr.weights._calibration import calibrate, calibration_inputs
from robustlr.weights._input_moments import warn_of_nonfinite
from robustlr.weights._layers import Layer, Rank, Where, describe, fit_ranks, plan, reasons_for
from robustlr.weights._layout import Layout
from robustlr.weights._lowrank import Factors, Ranks, assemble, with_capacity
from robustlr.weights._structured import is_structured, unstack
from robustlr.weights._usages import Usage, kernels, survey

_NEEDS_ONES = {"mul", "div", "log", "sqrt", "rsqrt"}


class _Choice(NamedTuple):
    usage: Usage
    ranks: Ranks
    capacity: Ranks


def factorize(
    apply_fn: Callable[..., Any],
    params: PyTree,
    *inputs: Any,
    rank: Rank,
    capacity: Rank | None = None,
    where: Where = None,
    calibration: Any = None,
) -> PyTree:
    """Approximates trained kernels by `LowRank` and `Tucker` weights. Run the result with `factored`.

    To train from scratch use `initialize`: truncating a random kernel loses most of its scale.

    A matrix W becomes U S V^T, its singular value decomposition cut to `rank` values. A convolution takes the leading
    singular vectors of its input and of its output channels.

    Args:
        apply_fn: The model, `apply_fn(params, *inputs)`.
        params: Its trainable parameters, and nothing else.
        *inputs: Arrays or shapes that the model accepts. Only their shapes are used.
        rank: The starting rank. With a number, each side of a convolution gets at most half its channels,
            and a kernel that would not get smaller stays dense. A function of a `Layer` gives a number or a
            pair for each kernel, which is taken even where it saves nothing.
        capacity: The columns to store, as a number or such a function. By default twice the rank, which is
            the room that `optim.dlrt` needs to move the bases.
        where: The kernels to factorise, as a regular expression to find in their paths or a function of a
            `Layer`. By default all but the first and the last. `layers` tells why any stays dense.
        calibration: A few hundred real inputs: an array in place of the one input of its kind, or a tuple
            in place of all `inputs`. Each layer is then fitted to the dense model's outputs on them, which
            stays closer to them than the default, a truncated SVD. Put the model in inference mode.
            The fewer rows reach a layer, the closer it stays to the SVD. Rows with activations that are not
            finite are left out, and kernels that are used more than once per call take the SVD, each with a warning.

    Returns:
        `params` with the chosen kernels replaced. Factors are float32 or wider.

    Raises:
        ValueError: If no kernel is factorised; the message gives each one's reason.

    Examples:
        >>> model = lambda params, x: x @ params["kernel"]
        >>> params = {"kernel": jnp.diag(jnp.array([4.0, 3.0, 2.0, 1.0]))}
        >>> small = robustlr.factorize(model, params, jnp.ones((1, 4)), rank=1, where="kernel")
        >>> small["kernel"].U.shape  # The capacity is twice the rank.
        (4, 2)
        >>> round(float(jnp.sum((small["kernel"].dense() - params["kernel"]) ** 2)), 3)  # 3^2 + 2^2 + 1^2
        14.0

    References:
        Schotthöfer, Yang and Schnake, "Dynamical Low-Rank Compression of Neural Networks with Robustness under
        Adversarial Attacks", NeurIPS 2025. The paper starts from the truncated SVD. The fit to `calibration` is our
        own.
    """
    _, chosen = _choose(apply_fn, params, inputs, rank, capacity, where)
    params = unstack(params, chosen)
    leaves = named_leaves(params)
    for path in chosen:
        if isinstance(leaves[path], jax.ShapeDtypeStruct):
            raise TypeError(f"params must hold arrays, got only the shape of {path!r}. Use initialize for shapes.")
        if is_concrete(finite := jnp.isfinite(leaves[path]).all()) and not finite:
            raise ValueError(f"params must be finite, got NaN or infinity in {path!r}.")

    data = None if calibration is None else calibration_inputs(calibration, inputs)
    fitted = {} if data is None else _used_once(chosen)
    weights = {
        path: _truncated_svd(leaves[path], usage.layout, ranks)
        for path, (usage, ranks, _) in chosen.items()
        if path not in fitted
    }
    if data is not None and fitted:
        stacks = {stack for path in fitted if (stack := chosen[path].usage.stack) is not None}
        calibrated, nonfinite = calibrate(apply_fn, params, data, fitted, weights, stacks)
        warn_of_nonfinite(nonfinite)
        weights |= calibrated
    return replace_leaves(params, {path: _pad(w, chosen[path].capacity) for path, w in weights.items()})


def initialize(
    key: jax.Array,
    apply_fn: Callable[..., Any],
    shapes: PyTree,
    *inputs: Any,
    rank: Rank,
    capacity: Rank | None = None,
    where: Where = None,
    scale: float = 2.0,
) -> PyTree:
    """Fresh factors for training from scratch. No factorised kernel ever exists as a dense array.

    Bases are random and cores perfectly conditioned, with the norm of a dense kernel whose entries have
    variance `scale / fan_in`.

    Args:
        key: A random key.
        apply_fn: The model, `apply_fn(params, *inputs)`.
        shapes: The parameters, as `jax.eval_shape` gives them or as arrays. Of the leaves that stay dense,
            arrays are kept. Shapes are filled: kernels at that same variance, embedding tables at 1 / width,
            scales and divisors with ones, and the rest with zeros. The model's own initialisers are not
            known here, so give arrays for leaves that need other values, such as a PReLU's slope.
        *inputs: Arrays or shapes that the model accepts.
        rank: The starting rank, as in `factorize`.
        capacity: The columns to store, as in `factorize`.
        where: The kernels to factorise, as in `factorize`.
        scale: 2 is He's initialisation, which suits ReLU; 1 is LeCun's.

    Returns:
        Parameters in the structure of `shapes`, to run with `factored`.

    Examples:
        >>> model = lambda params, x: x @ params["kernel"]
        >>> shapes = {"kernel": jax.ShapeDtypeStruct((16, 8), jnp.float32)}
        >>> params = robustlr.initialize(jax.random.key(0), model, shapes, jnp.ones((1, 16)), rank=2, where="kernel")
        >>> round(float(jnp.mean(params["kernel"].dense() ** 2)), 3)  # scale / fan_in = 2 / 16
        0.125
    """
    check_number("scale", scale, positive=True)
    usages, chosen = _choose(apply_fn, shapes, inputs, rank, capacity, where)
    shapes = unstack(shapes, chosen)
    leaves = named_leaves(shapes)
    fresh: dict[str, Any] = {}
    for usage, leaf_key in zip(usages, jax.random.split(key, len(usages)), strict=True):
        if usage.path in chosen:
            fresh[usage.path] = _random_factors(leaf_key, scale, usage.layout, usage.dtype, *chosen[usage.path][1:])
        elif stacked := [choice for choice in chosen.values() if choice.usage.stack == usage.path]:
            for (layer, *sizes), layer_key in zip(stacked, jax.random.split(leaf_key, len(stacked)), strict=True):
                fresh[layer.path] = _random_factors(layer_key, scale, layer.layout, layer.dtype, *sizes)
        elif isinstance(leaves[usage.path], jax.ShapeDtypeStruct):
            fresh[usage.path] = _plain_leaf(leaf_key, scale, usage)
    return replace_leaves(shapes, fresh)


def _choose(
    apply_fn: Callable[..., Any], params: PyTree, inputs: Sequence[Any], rank: Rank, capacity: Rank | None, where: Where
) -> tuple[list[Usage], dict[str, _Choice]]:
    check_trainable(params)
    if rank is None:
        raise TypeError("rank must be a whole number or a function of a Layer, got None.")
    if any(map(is_structured, jax.tree.leaves(params, is_leaf=is_structured))):
        raise ValueError("params are already factorised or adapted. Pass robustlr.densify(params) to start again.")
    usages = survey(apply_fn, params, inputs)
    by_path = kernels(usages)
    planned = plan(usages, rank, where)
    chosen = {
        layer.path: _Choice(usage, layer.rank, _capacity(capacity, describe(usage), layer.rank))
        for layer in planned
        if layer.rank is not None and (usage := by_path[layer.path])
    }
    if not chosen:
        raise ValueError(
            f"No kernel was factorised ({reasons_for(planned)}). Lower the rank, or choose kernels with `where`; "
            "robustlr.layers lists them all."
        )
    return usages, chosen


def _used_once(chosen: dict[str, _Choice]) -> dict[str, Ranks]:
    """The ranks of the kernels that calibration can fit. It warns of the others."""
    depths = Counter(choice.usage.stack for choice in chosen.values())
    once = {
        path: ranks
        for path, (usage, ranks, _) in chosen.items()
        if sum(site.repeats for site in usage.sites) == (1 if usage.stack is None else depths[usage.stack])
    }
    if shared := [path for path in chosen if path not in once]:
        warnings.warn(
            f"calibration cannot fit a kernel that is used more than once in a call. {len(shared)} of {len(chosen)}, "
            f"such as {shared[0]!r}, take the plain SVD.",
            stacklevel=3,
        )
    return once


def _capacity(capacity: Rank | None, layer: Layer, ranks: Ranks) -> Ranks:
    if capacity is None:
        return fit_ranks("capacity", (2 * ranks[0], 2 * ranks[1]), layer)
    columns = fit_ranks("capacity", capacity(layer) if callable(capacity) else capacity, layer)
    if columns[0] < ranks[0] or columns[1] < ranks[1]:
        raise ValueError(f"capacity must be at least the rank, {ranks} for {layer.path!r}; got {columns}.")
    return columns


_pad = jax.jit(with_capacity, static_argnums=1)


@functools.partial(jax.jit, static_argnums=(1, 2))
@precise
def _truncated_svd(parameter: jax.Array, layout: Layout, ranks: Ranks) -> Factors:
    kernel = layout.to_standard(widen(parameter))
    if layout.window:  # The higher-order SVD: each side's leading directions, and the core by projection.
        U, V = mode_svd(kernel, -2)[0][:, : ranks[0]], mode_svd(kernel, -1)[0][:, : ranks[1]]
        return assemble(U, project(kernel, U, V), V, layout, parameter.dtype)
    left, values, right_t = svd(kernel)
    rank = ranks[0]
    return assemble(left[:, :rank], jnp.diag(values[:rank]), right_t[:rank].T, layout, parameter.dtype)


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _random_factors(key: jax.Array, scale: float, layout: Layout, dtype: Any, ranks: Ranks, capacity: Ranks) -> Factors:
    wide = jnp.promote_types(dtype, jnp.float32)
    keys = jax.random.split(key, 3)
    U = orthonormalize(jax.random.normal(keys[0], (layout.n_in, capacity[0]), wide))
    V = orthonormalize(jax.random.normal(keys[1], (layout.n_out, capacity[1]), wide))
    if layout.window:
        core = jax.nn.initializers.orthogonal()(keys[2], (*layout.window, *ranks), wide)
    else:
        core = jnp.eye(ranks[0], dtype=wide)
    core *= jnp.sqrt(scale * layout.n_out) / jnp.linalg.norm(core)
    padding = [(0, 0)] * len(layout.window) + [(0, c - r) for c, r in zip(capacity, ranks, strict=True)]
    return assemble(U, jnp.pad(core, padding), V, layout, dtype)


def _plain_leaf(key: jax.Array, scale: float, usage: Usage) -> jax.Array:
    if not (usage.is_kernel or usage.sites) or not jnp.issubdtype(usage.dtype, jnp.floating):
        return jnp.full(usage.shape, not _NEEDS_ONES.isdisjoint(usage.other_uses), usage.dtype)
    if "gather" in usage.other_uses:
        variance = 1 / usage.shape[-1]
    else:
        variance = scale / (math.prod(usage.layout.window) * usage.layout.n_in)
    return (variance**0.5 * jax.random.normal(key, usage.shape)).astype(usage.dtype)

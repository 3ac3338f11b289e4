"""Puts adapters on a model's kernels."""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from robustlr._checks import check_choice, check_integer, check_number, check_trainable
from robustlr._compile import jit
from robustlr._linalg import orthonormalize, precise, svd
from robustlr._sharding import place, replicated, split
from robustlr._tree import PyTree, named_leaves, over_arrays, replace_leaves
from robustlr.weights._adapters import DoRA, LoRA, adapter_layout, adapters_in, as_base, base_matrix
from robustlr.weights._calibration import calibration_inputs, row_weights, warn_of_nonfinite, weighted
from robustlr.weights._layers import Where, plan, reasons_for
from robustlr.weights._placement import side_axes
from robustlr.weights._rewriter import intercept
from robustlr.weights._site import Site
from robustlr.weights._structured import densify, is_structured, kernel_sharding_of
from robustlr.weights._usages import Usage, kernels, survey, unstack

# The weight of the random directions that fill in where the data span too few, as a share of the mean eigenvalue.
# It is larger than rounding errors and smaller than any direction that the data show.
_FILLER = 1e-3


def adapt(
    key: jax.Array,
    apply_fn: Callable[..., Any],
    params: PyTree,
    *inputs: Any,
    rank: int,
    alpha: float | None = None,
    where: Where = None,
    start: str = "kaiming",
    dora: bool = False,
    calibration: Any = None,
) -> PyTree:
    """Replaces kernels by `LoRA` or `DoRA` weights that compute the same. Run the result with `factored`.

    `trainable` picks out what to train, and `densify` merges the adapters into their kernels.

    A kernel W0 becomes W0 + (alpha / rank) B A, with A `[rank, d_in]` and B `[d_out, rank]`.

    Args:
        key: A random key, for A.
        apply_fn: The model, `apply_fn(params, *inputs)`.
        params: Its parameters. Kernels that are already factorised may be adapted too.
        *inputs: Arrays or shapes that the model accepts.
        where: The kernels to adapt, as in `factorize`.
        rank: r. A kernel with fewer inputs gets as many as it has.
        alpha: The addition is scaled by alpha / rank; by default by 1.
        start: With `"kaiming"`, B is zero and A uniform within 1 / sqrt(d_in), as in PEFT. `"orthonormal"` makes
            those rows orthonormal. `"pissa"` (Meng et al., 2024) moves each kernel's leading singular directions
            from the base into the adapter.
        dora: Whether to make `DoRA` weights.
        calibration: Real inputs, as in `factorize`. A then holds the leading directions of each kernel's inputs,
            and so gives them away: under differential privacy, use public data. Where the inputs span fewer than
            `rank` directions, the rest are random, as are a table's.

    Returns:
        `params` with the chosen kernels replaced.

    Examples:
        >>> model = lambda params, x: x @ params["kernel"]
        >>> params, x = {"kernel": jnp.ones((6, 4))}, jnp.ones((1, 6))
        >>> adapted = robustlr.adapt(jax.random.key(0), model, params, x, rank=2, where="kernel")
        >>> adapted["kernel"].A.shape, adapted["kernel"].B.shape
        ((2, 6), (4, 2))
        >>> print(robustlr.factored(model)(adapted, x))  # B is zero, so the output is unchanged.
        [[6. 6. 6. 6.]]

    References:
        Hu et al., "LoRA: Low-Rank Adaptation of Large Language Models", 2022.
    """
    check_trainable(params)
    check_integer("rank", rank)
    check_number("alpha", rank if alpha is None else alpha, positive=True)
    check_choice("start", start, STARTS)
    if calibration is not None and start == "pissa":
        raise ValueError("Pass start='pissa' or calibration, not both: each decides A.")
    if adapters_in(params):
        raise ValueError("params already have adapters. Pass robustlr.densify(params) to merge them and start again.")
    usages = kernels(survey(apply_fn, params, inputs))
    layers = plan(list(usages.values()), None, where)
    if not (chosen := [layer.path for layer in layers if layer.reason is None]):
        raise ValueError(f"No kernel was adapted ({reasons_for(layers)}). Choose kernels with `where`.")

    params = unstack(params, (usages[path] for path in chosen))
    leaves, scale = named_leaves(params, is_structured), 1.0 if alpha is None else float(alpha) / rank
    adapters = {
        path: _fresh(jax.random.fold_in(key, index), leaves[path], usages[path], rank, scale, dora)
        for index, path in enumerate(chosen)
    }
    if calibration is not None:
        stacks = {stack for path in chosen if (stack := usages[path].stack) is not None}
        fitted = [path for path in chosen if not usages[path].is_table]
        moments, nonfinite = _input_moments(apply_fn, params, calibration_inputs(calibration, inputs), fitted, stacks)
        warn_of_nonfinite(nonfinite)
        adapters |= {path: _along(adapters[path], moments[path]) for path in fitted}
    started = {path: _started(adapter, STARTS[start]) for path, adapter in adapters.items()}
    return replace_leaves(params, started, is_structured)


def _started(adapter: LoRA, start: Callable[[LoRA], LoRA]) -> LoRA:
    """On a mesh, A then follows the base's inputs and B its outputs."""
    if (kernel := kernel_sharding_of(adapter.base)) is None:
        return start(adapter)
    inputs, outputs = side_axes(adapter_layout(adapter), kernel)
    base = adapter.base
    if start is pissa:
        adapter = start(jax.tree.map(replicated, adapter))
        base = place(adapter.base, kernel)
    else:
        adapter = start(adapter)
    parts = {"A": split(kernel, (), inputs), "B": split(kernel, outputs), "magnitude": split(kernel, outputs)}
    placed = {name: place(getattr(adapter, name), where) for name, where in parts.items() if hasattr(adapter, name)}
    return dataclasses.replace(adapter, base=base, **placed)


def orthonormal(adapter: LoRA) -> LoRA:
    """The adapter with orthonormal rows of the same span in A. It computes the same only while B is zero."""
    return dataclasses.replace(adapter, A=orthonormalize(adapter.A.T).T)


@jit
@precise
def pissa(adapter: LoRA) -> LoRA:
    """A fresh adapter whose product is its kernel's best approximation. The base keeps the rest."""
    if is_structured(adapter.base):
        raise ValueError("PiSSA changes the base, which must be a plain kernel. Use robustlr.densify(params).")
    matrix = base_matrix(adapter)
    rank = min(len(adapter.A), len(matrix))
    left, values, right_t = svd(matrix)
    roots = jnp.sqrt(values[:rank] / adapter.scale)
    B, A = left[:, :rank] * roots, roots[:, None] * right_t[:rank]
    return dataclasses.replace(adapter, base=as_base(adapter, matrix - adapter.scale * B @ A), A=A, B=B)


STARTS: dict[str, Callable[[LoRA], LoRA]] = {"kaiming": lambda w: w, "orthonormal": orthonormal, "pissa": pissa}


def kaiming(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return jax.random.uniform(key, shape, dtype, -1, 1) / math.sqrt(shape[-1])


def _fresh(key: jax.Array, base: Any, usage: Usage, rank: int, scale: float, dora: bool) -> LoRA:
    layout, dtype = usage.layout, jnp.promote_types(usage.dtype, jnp.float32)
    d_in = math.prod(layout.window) * layout.n_in
    rank = min(rank, d_in)
    A, B = kaiming(key, (rank, d_in), dtype), jnp.zeros((layout.n_out, rank), dtype)
    A = A * math.sqrt(d_in) if usage.is_table else A  # A lookup reads one column of A, where a product sums d_in.
    adapter = LoRA(base, A, B, scale=scale, _layout=layout)
    if not dora:
        return adapter
    norms = jnp.linalg.norm(base_matrix(jax.tree.map(replicated, adapter)), axis=1)
    return DoRA(base, A, B, norms, scale=scale, _layout=layout)


@precise
def _along(adapter: LoRA, moment: jax.Array) -> LoRA:
    """The adapter with the leading eigenvectors as A. Its own random rows fill in for those that the data lack."""
    filler = _FILLER * jnp.where(moment.any(), jnp.trace(moment) / len(moment), 1)
    directions = jnp.linalg.eigh(moment + filler * adapter.A.T @ adapter.A)[1][:, ::-1]
    return dataclasses.replace(adapter, A=directions[:, : len(adapter.A)].T.astype(adapter.A.dtype))


def _input_moments(
    apply_fn: Callable[..., Any], params: PyTree, inputs: Sequence[Any], paths: Collection[str], stacks: Collection[str]
) -> tuple[dict[str, jax.Array], dict[str, jax.Array]]:
    """The uncentred second moment of each kernel's inputs at its first use, and the count of non-finite rows."""

    def measure(params: PyTree, *inputs: Any) -> Any:
        moments: dict[str, jax.Array] = {}
        nonfinite: dict[str, jax.Array] = {}

        def record(site: Site, x: jax.Array, weight: Any) -> None:
            if site.path is not None and site.path in paths and site.path not in moments:
                if site.repeats > 1 or site.in_while:
                    raise ValueError(f"calibration cannot see the inputs of {site.path!r}, which is inside a loop.")
                weights, nonfinite[site.path] = row_weights(x)
                rows = site.patches(weighted(x, weights))
                moments[site.path] = jnp.matmul(rows.T, rows, precision="highest")

        intercept(apply_fn, record, keep_remat=False, unroll=stacks, on_mesh="gathered")(densify(params), *inputs)
        return moments, nonfinite

    return over_arrays(jit, measure, params, *inputs)

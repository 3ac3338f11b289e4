"""Turns trained kernels into factors of given ranks."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from robustlr._compile import jit
from robustlr._linalg import mode_svd, precise, project, svd, widen
from robustlr._sharding import replicated, sharding_of
from robustlr._tree import PyTree, named_leaves, replace_leaves
from robustlr.compression._analysis import analyse
from robustlr.compression._batches import Batch
from robustlr.compression._signals import Signal
from robustlr.weights import (
    Factors,
    Layout,
    Rank,
    Ranks,
    Where,
    assemble,
    calibration_inputs,
    check_kernels,
    choose,
    joined,
    kernels,
    placed_as,
    survey,
    unstack,
    with_capacity,
)

_ENTRIES_AT_ONCE = 2**20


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

    To reach a given size use `compress`. To train from scratch use `initialize`: truncating a random kernel loses
    most of its scale.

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
            `Layer`. By default all but the first, the last and embedding tables. `layers` tells why any stays dense.
        calibration: A few hundred real inputs: an array in place of the one input of its kind, or a tuple
            in place of all `inputs`. The factors are then those of `compress` at these ranks, which stay much
            closer to the model than the default, a truncated SVD. Put the model in inference mode. The fewer rows
            reach a layer, the closer it stays to the SVD.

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
        Adversarial Attacks", NeurIPS 2025. The paper starts from the truncated SVD.
    """
    usages, chosen = choose(apply_fn, params, inputs, rank, capacity, where)
    check_kernels(params, taken := [choice.usage for choice in chosen.values()])
    params = unstack(params, taken)
    leaves = named_leaves(params)
    # No gradient reaches into a while loop, so calibration cannot weigh its kernels.
    weighed = {path: choice for path, choice in chosen.items() if calibration is not None and not choice.usage.in_while}
    weights = {
        path: placed_as(_truncated_svd(leaves[path], usage.layout, ranks), sharding_of(leaves[path]))
        for path, (usage, ranks, _) in chosen.items()
        if path not in weighed
    }
    if weighed:
        batches = _in_batches(calibration, inputs)
        measured = kernels(survey(apply_fn, params, batches[0].inputs))
        # The last layer may be new and untrained, so what it reads is kept, and not what it makes of that.
        last = max(kernels(usages).values(), key=lambda usage: usage.last_call)
        signal = Signal(apply_fn, "values", None if last.path in chosen or last.stack is not None else last.path)
        analysis = analyse(jax.random.key(0), signal, params, batches, {path: measured[path] for path in weighed})
        weights |= analysis.factors({path: choice.ranks for path, choice in weighed.items()})
    return joined(replace_leaves(params, {path: _pad(w, chosen[path].capacity) for path, w in weights.items()}))


def _in_batches(calibration: Any, inputs: Sequence[Any]) -> list[Batch]:
    """An array is divided, which bounds the memory. Of a tuple, we cannot tell which inputs are batches."""
    whole = calibration_inputs(calibration, inputs)
    if isinstance(calibration, tuple):
        return [Batch.of(whole)]
    size = len(calibration) // min(math.ceil(calibration.size / _ENTRIES_AT_ONCE), len(calibration))
    starts = range(0, len(calibration) - size + 1, size)
    return [Batch.of(tuple(x[start : start + size] if x is calibration else x for x in whole)) for start in starts]


_pad = jit(with_capacity, static_argnums=1)


@functools.partial(jit, static_argnums=(1, 2))
@precise
def _truncated_svd(parameter: jax.Array, layout: Layout, ranks: Ranks) -> Factors:
    kernel = layout.to_standard(widen(replicated(parameter)))
    if layout.window:  # The higher-order SVD: each side's leading directions, and the core by projection.
        U, V = mode_svd(kernel, -2)[0][:, : ranks[0]], mode_svd(kernel, -1)[0][:, : ranks[1]]
        return assemble(U, project(kernel, U, V), V, layout, parameter.dtype)
    left, values, right_t = svd(kernel)
    rank = ranks[0]
    return assemble(left[:, :rank], jnp.diag(values[:rank]), right_t[:rank].T, layout, parameter.dtype)

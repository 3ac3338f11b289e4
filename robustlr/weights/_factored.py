"""Runs an unchanged model on structured weights."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from robustlr._checks import check_choice, check_not_a_module
from robustlr._tree import PyTree
from robustlr.weights._convolution import CHOICES
from robustlr.weights._rewriter import intercept
from robustlr.weights._site import Site
from robustlr.weights._structured import is_structured

T = TypeVar("T")


def factored(
    apply_fn: Callable[..., T], *, convolutions: str = "auto", compute_dtype: jax.typing.DTypeLike | None = None
) -> Callable[..., T]:
    """Makes `apply_fn(params, *args, **kwargs)` accept `LowRank`, `Tucker`, `LoRA` and `DoRA` weights.

    The model is traced with dense shapes and replayed with the factors, so no dense kernel is formed. Use
    the result under `jax.jit`, as it traces on every call. Wrapping it again replaces its options.

    Args:
        apply_fn: A pure function whose first argument holds the parameters.
        convolutions: How every convolution, dense ones too, runs on a CPU. `"auto"` chooses by shape between
            XLA's convolution and a matrix product of patches. `"patches"` always takes the product, for
            callers that differentiate inside a loop. `"native"` never does, for exporters. Accelerators
            always use XLA's convolution.
        compute_dtype: Mixed precision: the type, such as `jnp.bfloat16`, in which kernels are applied. The
            rest of the model keeps its own types.

    Returns:
        A function with the signature of `apply_fn`. It raises `ValueError` if the model needs a factorised weight as a
            dense array.

    Examples:
        The model's `x @ w` runs as ((x U) S) V^T:

        >>> weight = robustlr.LowRank(U=jnp.eye(3, 1), S=jnp.array([[2.0]]), V=jnp.eye(2, 1))
        >>> print(jax.jit(robustlr.factored(lambda w, x: x @ w))(weight, jnp.ones((1, 3))))
        [[2. 0.]]
    """
    if not callable(apply_fn):
        raise TypeError(f"apply_fn must be a function of (params, *inputs), got {type(apply_fn).__name__}.")
    check_choice("convolutions", convolutions, CHOICES)
    if compute_dtype is not None and not jnp.issubdtype(compute_dtype, jnp.floating):
        raise ValueError(f"compute_dtype must be a floating type such as jnp.bfloat16, got {compute_dtype}.")

    def handler(site: Site, x: jax.Array, weight: Any) -> jax.Array | None:
        site = site.convolving(convolutions)
        if compute_dtype is not None:
            site = dataclasses.replace(site, dtype=compute_dtype, accumulator=None)
        if is_structured(weight):
            return weight._apply(site, x)
        if site.lookup or (compute_dtype is None and (site.geometry is None or convolutions == "native")):
            return None
        return site.apply(x, site.layout.to_standard(weight))

    rewritten = intercept(apply_fn, handler)

    @functools.wraps(apply_fn, updated=())
    def wrapped(params: PyTree, /, *args: Any, **kwargs: Any) -> T:
        check_not_a_module(params)
        return rewritten(params, *args, **kwargs)

    return wrapped

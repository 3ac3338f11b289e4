"""Matrix products that round their operands to bfloat16 and give float32 results, as a TPU computes them.

`factored(compute_dtype=...)` rounds the results too. XLA has no CPU kernel for that and converts the operands back to
float32, so only this form is faster on a CPU that supports bfloat16.

It cannot replace `compute_dtype`. Rounding the backward pass takes a `custom_vjp`, which has no forward-mode derivative
and hides the product from an outer `intercept`, such as the one that collects curvature.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from robustlr.weights._rewriter import intercept
from robustlr.weights._site import Site
from robustlr.weights._structured import is_structured


def rounded(apply_fn: Callable[..., Any]) -> Callable[..., Any]:
    """Like `factored(apply_fn)`, with these products. Convolutions and the kernels' gradients are not rounded."""

    def handler(site: Site, x: jax.Array, weight: Any) -> jax.Array:
        site = _RoundedSite(**vars(site))
        return weight._apply(site, x) if is_structured(weight) else site.apply(x, site.layout.to_standard(weight))

    return intercept(apply_fn, handler)


class _RoundedSite(Site):
    def mix(self, x: jax.Array, matrix: jax.Array) -> jax.Array:
        return _product(x.reshape(-1, x.shape[-1]), matrix).reshape(*x.shape[:-1], -1)


@jax.custom_vjp
def _product(x: jax.Array, matrix: jax.Array) -> jax.Array:
    return _contract("ri,io->ro", x, matrix)


def _backward(operands: tuple[jax.Array, jax.Array], g: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, matrix = operands
    return _contract("ro,io->ri", g, matrix).astype(x.dtype), (x.T @ g).astype(matrix.dtype)


def _contract(axes: str, *operands: jax.Array) -> jax.Array:
    return jnp.einsum(axes, *(a.astype(jnp.bfloat16) for a in operands), preferred_element_type=jnp.float32)


_product.defvjp(lambda x, matrix: (_product(x, matrix), (x, matrix)), _backward)

"""Counts the multiply-adds that belong to no kernel."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from robustlr._tree import PyTree, over_arrays
from robustlr.weights._rewriter import intercept
from robustlr.weights._site import Site
from robustlr.weights._structured import densify, stands_in


def other_work(apply_fn: Callable[..., Any], params: PyTree, inputs: Sequence[Any]) -> int:
    """Those of products between activations, and with kernels that the model computes or that we cannot follow.

    A conditional counts as its dearest branch, and a `while` loop as one round.
    """

    def without_kernels(site: Site, x: jax.Array, weight: Any) -> jax.Array | None:
        if site.path is None or len(jnp.shape(weight)) < 2:
            return None
        y = jax.eval_shape(site.apply, x, site.layout.to_standard(weight))
        return jnp.zeros(y.shape, y.dtype)

    def trace(params: PyTree, *inputs: Any) -> Any:
        return jax.tree.leaves(intercept(apply_fn, without_kernels)(params, *inputs))

    shapes = jax.tree.map(lambda w: jax.eval_shape(densify, w) if stands_in(w) else w, params, is_leaf=stands_in)
    return multiply_adds(over_arrays(jax.make_jaxpr, trace, shapes, *inputs).jaxpr)


def multiply_adds(jaxpr: core.Jaxpr) -> int:
    return sum(map(_of_equation, jaxpr.eqns))


def _of_equation(eqn: Any) -> int:
    name, params = eqn.primitive.name, eqn.params
    if name == "conv_general_dilated":
        kernel = eqn.invars[1].aval
        outputs = eqn.outvars[0].aval.size // math.prod(params["lhs_dilation"])  # The zeros between inputs are free.
        return outputs * kernel.size // kernel.shape[params["dimension_numbers"].rhs_spec[0]]
    if name in ("dot_general", "ragged_dot_general"):
        ragged = params.get("ragged_dot_dimension_numbers")
        (contracted, _), _ = ragged.dot_dimension_numbers if ragged else params["dimension_numbers"]
        return eqn.outvars[0].aval.size * math.prod(eqn.invars[0].aval.shape[axis] for axis in contracted)
    inner = list(map(multiply_adds, core.jaxprs_in_params(params)))
    return max(inner) if name == "cond" else sum(inner) * (params["length"] if name == "scan" else 1)

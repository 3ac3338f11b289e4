import jax
import jax.numpy as jnp

import robustlr
from robustlr.weights._bfloat16 import rounded
from tests.helpers import KEY, assert_close, mlp, mlp_params, normal


def coarse(x):
    return x.astype(jnp.bfloat16).astype(jnp.float32)


def test_operands_are_rounded_in_both_passes_and_sums_are_not():
    w, x, g = normal(64, 5), normal(3, 64), normal(3, 5)
    y, pull_back = jax.vjp(rounded(lambda w, x: x @ w), w, x)
    assert_close([y, *pull_back(g)], [coarse(x) @ coarse(w), x.T @ g, coarse(g) @ coarse(w).T], 1e-6)


def test_the_gradients_of_adapters_are_near_the_exact_ones_example_by_example():
    x = normal(4, 6)
    params = robustlr.adapt(KEY, mlp, mlp_params(), x[:1], rank=2)

    def gradients(apply):
        loss = lambda trained, x: apply(robustlr.combine(params, trained), x[None]).sum()
        return jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(robustlr.trainable(params), x)

    assert_close(gradients(rounded(mlp)), gradients(robustlr.factored(mlp)), 0.03)

"""Kernels that a model scales before it uses them, or uses in a `while_loop`."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import robustlr
from tests.helpers import KEY, assert_close, everything, normal

X = normal(40, 12)
DENSE = {"w": normal(12, 12, seed=1) / 4, "gain": jnp.float32(1.7)}
SCALED = {
    "times": lambda p, x: x @ (p["w"] * 0.3),
    "learnt, from the left": lambda p, x: x @ (p["gain"] * p["w"]).T,
    "twice": lambda p, x: x @ (2 * p["w"] / p["gain"]),
    "stopped": lambda p, x: x @ lax.stop_gradient(p["w"] * p["gain"]) + x @ (lax.stop_gradient(p["w"]) * p["gain"]),
    "rematerialised": lambda p, x: x @ jax.checkpoint(lambda w, c: w * jnp.sin(c))(p["w"], p["gain"]),
    "looked up": lambda p, x: (p["w"] * p["gain"])[jnp.array([3, 1])],
    "convolved": lambda p, x: lax.conv(x[:, :, None], (p["w"] * p["gain"])[:, :, None], (1,), "SAME"),
    "experts": lambda p, x: jnp.einsum("bei,eio->beo", jnp.stack([x, -x], 1), p["w"] / p["gain"]),
}


@pytest.mark.parametrize("how", SCALED)
def test_a_scaled_kernel_gives_the_dense_values_and_gradients(how):
    model, dense = SCALED[how], DENSE | ({"w": normal(2, 12, 12)} if how == "experts" else {})
    params = robustlr.factorize(model, dense, X, rank=2, where=everything)
    ours = jax.value_and_grad(lambda p: jnp.sin(robustlr.factored(model)(p, X)).sum())
    theirs = jax.value_and_grad(lambda p: jnp.sin(model(robustlr.densify(p), X)).sum())
    assert_close(jax.jit(ours)(params), jax.jit(theirs)(params))


def test_calibration_weighs_a_scaled_kernel_as_it_does_a_scaled_product():
    def factors(model):
        return robustlr.factorize(model, DENSE, X, rank=3, where="w", calibration=X * jnp.arange(12))["w"].dense()

    assert_close(factors(lambda p, x: jnp.tanh(x @ (p["w"] / 9))), factors(lambda p, x: jnp.tanh(x @ p["w"] / 9)), 1e-3)


@pytest.mark.parametrize("model", [lambda p, x: x @ (1 / p["w"]), lambda p, x: x @ (p["w"] * x[:12])])
def test_other_arithmetic_needs_the_dense_kernel(model):
    with pytest.raises(ValueError, match="needs it as a dense array"):
        robustlr.factorize(model, DENSE, X, rank=2, where="w")


def generate(params, x):
    """The parameters ride in the carry, as they do in many samplers."""

    def step(carry):
        count, x, params = carry
        return count + 1, jnp.tanh(x @ params["w"]), params

    x = lax.while_loop(lambda carry: carry[0] < 3, step, (0, x, params))[1]
    return x @ params["head"]


LOOPED = {"w": DENSE["w"], "head": normal(12, 10, seed=2)}


def test_a_kernel_in_a_while_loop_runs_as_its_factors():
    params = robustlr.factorize(generate, LOOPED, X, rank=2, where=everything)
    assert isinstance(params["w"], robustlr.LowRank)
    assert_close(jax.jit(robustlr.factored(generate))(params, X), generate(robustlr.densify(params), X))
    assert "f32[12,12]" not in str(jax.make_jaxpr(robustlr.factored(generate))(params, X))


def test_calibration_leaves_a_looped_kernel_to_the_svd_and_compress_leaves_it_dense():
    plain, fitted = (
        robustlr.factorize(generate, LOOPED, X, rank=2, where=everything, calibration=c) for c in (None, X)
    )
    assert_close(fitted["w"].dense(), plain["w"].dense())
    assert jnp.abs(fitted["head"].dense() - plain["head"].dense()).max() > 0.01
    small = robustlr.compress(KEY, generate, LOOPED, [X], compression=0.2)
    assert (type(small["w"]), type(small["head"])) == (type(LOOPED["w"]), robustlr.LowRank)
    with pytest.raises(ValueError, match="inside a loop"):
        robustlr.adapt(KEY, generate, LOOPED, X, rank=2, where="w", calibration=X)

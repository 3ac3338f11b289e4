import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import robustlr
from robustlr.regularizers import spectral
from tests.helpers import (
    KEY,
    assert_close,
    assert_orthonormal,
    convnet,
    convnet_params,
    equations,
    everything,
    mlp,
    mlp_params,
    normal,
)

X, IMAGES = normal(4, 6), normal(64, 6, 6, 2)


def test_the_default_takes_the_inner_kernels_at_twice_the_rank_with_exact_zeros_outside():
    params = robustlr.factorize(convnet, convnet_params(), IMAGES, rank=7)
    assert [type(params[name]).__name__ for name in ("conv", "hidden")] == ["Tucker", "LowRank"]
    assert isinstance(params["first"], jax.Array) and isinstance(params["last"], jax.Array)
    assert params["conv"].S.shape == (3, 3, 12, 14)  # At most half of the 12 input channels, doubled.
    assert np.count_nonzero(params["conv"].S) == np.count_nonzero(params["conv"].S[..., :6, :7]) == 9 * 6 * 7
    assert params["hidden"].U.shape == (16, 14)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(params)} == {"float32"}
    assert_orthonormal(params["conv"])
    assert_orthonormal(params["hidden"])


def test_a_matrix_gets_its_best_approximation():
    dense = mlp_params()
    error = np.linalg.norm(robustlr.factorize(mlp, dense, X, rank=5)["middle"].dense() - dense["middle"])
    assert_close(error, np.linalg.norm(np.linalg.svd(dense["middle"], compute_uv=False)[5:]))


def test_a_convolution_gets_the_truncated_higher_order_svd():
    kernel = np.asarray(convnet_params()["conv"])
    U, V = (np.linalg.svd(np.moveaxis(kernel, a, 0).reshape(kernel.shape[a], -1))[0][:, :4] for a in (2, 3))
    weight = robustlr.factorize(convnet, convnet_params(), IMAGES, rank=4)["conv"]
    assert_close(weight.dense(), np.einsum("ij,hwjk,ko->hwio", U @ U.T, kernel, V @ V.T))


@pytest.mark.parametrize("calibration", [None, IMAGES])
def test_full_rank_reproduces_the_model(calibration):
    dense = convnet_params()
    params = robustlr.factorize(convnet, dense, IMAGES, rank=lambda _: 99, where=everything, calibration=calibration)
    assert_close(robustlr.factored(convnet)(params, IMAGES), convnet(dense, IMAGES))


def test_calibration_beats_the_svd_on_new_data_also_inside_remat():
    def images(seed):  # Smooth, with correlated channels, like real ones.
        return normal(128, 1, 1, 1, seed=seed) * jnp.array([1.0, 0.5]) + 0.1 * normal(128, 6, 6, 2, seed=seed)

    dense, model = convnet_params(), jax.checkpoint(convnet)

    def error(**options):
        params = robustlr.factorize(model, dense, IMAGES[:1], rank=3, **options)
        assert_orthonormal(params["conv"])
        return jnp.linalg.norm(convnet(robustlr.densify(params), images(1)) - convnet(dense, images(1)))

    assert error(calibration=images(0)) < 0.25 * error()


def test_calibration_of_a_matrix_comes_close_to_the_least_error_of_its_rank():
    w, x = normal(12, 9), normal(200, 12) * jnp.arange(1, 13)
    weight = robustlr.factorize(lambda w, x: x @ w, w, x, rank=3, where=everything, calibration=(x,))
    least = np.linalg.norm(np.linalg.svd(x @ w, compute_uv=False)[3:])
    assert_close(np.linalg.norm(x @ weight.dense() - x @ w), least, 0.01)


def test_calibration_survives_zero_data_and_shared_kernels():
    def model(p, x):
        return jnp.tanh(jnp.tanh(x @ p["once"]) @ p["twice"]) @ p["twice"]

    dense, options = {"once": normal(6, 12), "twice": normal(12, 12)}, {"rank": 2, "where": everything}
    fitted = robustlr.factorize(model, dense, X, calibration=jnp.zeros((1, 6)), **options)
    assert_orthonormal(fitted["once"])
    assert np.isfinite(fitted["once"].S).all()
    assert_close(fitted["twice"].dense(), robustlr.factorize(model, dense, X, **options)["twice"].dense())


def test_fresh_factors_have_he_s_norm_and_perfect_conditioning():
    params = robustlr.initialize(KEY, convnet, jax.eval_shape(convnet_params), IMAGES, rank=4)
    for name, outputs in (("conv", 16), ("hidden", 20)):
        assert_close(jnp.sum(params[name].dense() ** 2), 2.0 * outputs)
        assert spectral(params[name].S, rank=4) < 1e-4
        assert_orthonormal(params[name])
    np.testing.assert_allclose(params["first"].var(), 2 / 18, rtol=0.3)


def test_initialize_fills_shapes_by_their_use_and_keeps_arrays():
    model = nn.Sequential([nn.Dense(30), nn.LayerNorm(), nn.Dense(30), nn.Dense(2)])
    shapes = jax.eval_shape(model.init, KEY, X)
    shapes["params"]["layers_3"]["bias"] = jnp.array([5.0, 6.0])
    params = robustlr.initialize(KEY, model.apply, shapes, X, rank=3)["params"]
    assert_close(params["layers_1"], {"bias": np.zeros(30), "scale": np.ones(30)})
    assert_close(params["layers_3"]["bias"], np.array([5.0, 6.0]))


def test_initialize_never_divides_by_zero():
    shapes = jax.eval_shape(lambda: {"w": jnp.zeros((9, 9)), "temperature": jnp.zeros(())})
    model = lambda p, x: x @ p["w"] / p["temperature"]
    assert robustlr.initialize(KEY, model, shapes, normal(1, 9), rank=2, where="w")["temperature"] == 1


def test_a_huge_layer_is_initialised_and_trained_without_its_kernel():
    n, layer = 50_000, lambda w, x: x @ w

    def start_and_step(x):
        w = robustlr.initialize(KEY, layer, jax.ShapeDtypeStruct((n, n), "float32"), x, rank=32, where=everything)
        optimizer = robustlr.optim.dlrt(optax.adam(1e-3), compression=0.99)
        return optimizer.update(jax.grad(lambda w: robustlr.factored(layer)(w, x).sum())(w), optimizer.init(w), w)

    jaxpr = jax.make_jaxpr(start_and_step)(jax.ShapeDtypeStruct((8, n), "float32")).jaxpr
    assert max(var.aval.size for eqn in equations(jaxpr) for var in eqn.outvars) <= 2 * n * 64


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rank": 0}, ValueError, "rank must be at least 1, got 0"),
        ({"rank": 0.5}, TypeError, "rank must be a whole number, got 0.5"),
        ({"rank": 20}, ValueError, "No kernel was factorised.*middle: it would not get smaller.*Lower the rank"),
        ({"rank": 4, "capacity": 3}, ValueError, "capacity must be at least the rank"),
        ({"rank": 4, "where": "nowhere"}, ValueError, "No kernel was factorised"),
        ({"rank": 4, "where": "("}, ValueError, "where must be a valid regular expression"),
        ({"rank": 4, "calibration": normal(9, 5)}, ValueError, r"calibration must be a batch.*\(9, 5\)"),
        ({"rank": 4, "calibration": X.at[0, 0].set(jnp.nan)}, ValueError, "calibration must be finite"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        robustlr.factorize(mlp, mlp_params(), X, **options)


def test_bad_parameters_are_refused():
    module = nnx.BatchNorm(6, rngs=nnx.Rngs(0))
    for params, error, message in [
        ({"params": mlp_params(), "batch_stats": {"mean": X}}, ValueError, r"variables\['params'\]"),
        (module, TypeError, "robustlr.models.Factored"),
        (nnx.state(module), ValueError, "BatchNorm statistics"),
        (jax.eval_shape(mlp_params), TypeError, "Use initialize"),
        (mlp_params() | {"late": jnp.full((30, 20), jnp.inf)}, ValueError, "finite.*'late'"),
        (robustlr.factorize(mlp, mlp_params(), X, rank=2), ValueError, "already factorised"),
    ]:
        with pytest.raises(error, match=message):
            robustlr.factorize(mlp, params, X, rank=2)

"""Kernels that a scan takes from one array, beside the same model with its loop written out."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import robustlr
from robustlr import models
from robustlr._tree import named_leaves
from tests.helpers import KEY, assert_close, convolve, equations, everything, normal

X, DENSE = normal(5, 20), {"w": normal(3, 20, 20) / 4, "b": normal(3, 20)}


def scanned(params, x):
    return jax.lax.scan(lambda x, p: (jnp.tanh(x @ p["w"] + p["b"]), None), x, params)[0]


def unrolled(params, x):
    for w, b in zip(params["w"], params["b"], strict=True):
        x = jnp.tanh(x @ w + b)
    return x


def by_depth(layer):
    return 2 + int(layer.path[-1])


def test_training_equals_that_of_separate_layers_at_ranks_of_their_own():
    def train(model, dense):
        params = robustlr.factorize(model, dense, X, rank=by_depth, where=everything)
        optimizer = robustlr.optim.dlrt(optax.sgd(0.1), tolerance=0.01, coefficient_steps=1)
        state = optimizer.init(params)

        @jax.jit
        def step(params, state):
            grads = jax.grad(lambda p: jnp.mean(robustlr.factored(model)(p, X) ** 2))(params)
            updates, state = optimizer.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        params = robustlr.optim.compact(*step(*step(params, state)))
        return params, robustlr.factored(model)(params, X), robustlr.layers(model, params, X)

    params, outputs, listed = train(scanned, DENSE)
    apart, expected, separately = train(unrolled, DENSE | {"w": list(DENSE["w"])})
    assert_close([robustlr.densify(params)["w"], outputs], [jnp.stack(robustlr.densify(apart)["w"]), expected])
    padded = {"multiply_adds": max(layer.multiply_adds for layer in separately)}
    assert listed == [dataclasses.replace(layer, **padded) for layer in separately if layer.rank]
    assert [w.S.shape for w in params["w"].layers] == [(2, 2), (3, 3), (4, 4)]


def test_the_model_stays_one_scan_and_forms_no_dense_kernel():
    params = robustlr.initialize(KEY, scanned, jax.eval_shape(lambda: DENSE), X, rank=3)
    eqns = list(equations(jax.make_jaxpr(robustlr.factored(scanned))(params, X).jaxpr))
    assert [eqn.primitive.name for eqn in eqns].count("dot_general") == 3
    assert all(var.aval.shape[-2:] != (20, 20) for eqn in eqns for var in eqn.outvars)
    assert not jnp.allclose(params["w"].layers[0].U, params["w"].layers[1].U)


def test_convolutions_in_reverse():
    def model(kernels, x):
        return jax.lax.scan(lambda x, kernel: (convolve(x, kernel), x.sum()), x, kernels, reverse=True)

    x = normal(2, 4, 4, 6)
    params = robustlr.factorize(model, normal(2, 3, 3, 6, 6) / 7, x, rank=by_depth, calibration=x)
    assert_close(robustlr.factored(model)(params, x), model(robustlr.densify(params), x))


def test_adapters():
    params = robustlr.adapt(KEY, scanned, DENSE, X, rank=2, dora=True)
    trained = robustlr.trainable(params)
    params = robustlr.combine(params, {path: array + 0.1 for path, array in trained.items()})
    assert {"w/0/B", "w/2/B"} <= set(trained)
    assert_close(robustlr.factored(scanned)(params, X), scanned(robustlr.densify(params), X))


@pytest.mark.parametrize(
    "start",
    [
        functools.partial(robustlr.factorize, rank=by_depth, capacity=6),
        functools.partial(robustlr.adapt, KEY, rank=2),
    ],
    ids=["factorize", "adapt"],
)
def test_calibration_equals_that_of_separate_layers(start):
    options = {"where": everything, "calibration": normal(99, 20) * 0.7 ** jnp.arange(20)}
    dense = jax.tree.map(lambda array: array[:2], DENSE)
    stacked, apart = start(scanned, dense, X, **options), start(unrolled, dense | {"w": list(dense["w"])}, X, **options)
    assert_close(named_leaves(stacked), named_leaves(apart))


class Blocks(nnx.Module):
    def __init__(self):
        self.layers = nnx.vmap(lambda key: nnx.Linear(20, 20, rngs=nnx.Rngs(key)))(jax.random.split(KEY, 3))

    def __call__(self, x):
        block = nnx.remat(lambda x, layer: jnp.tanh(layer(x)))
        return nnx.scan(block, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.layers)


def test_an_nnx_scan():
    model = models.Factored(Blocks(), X, rank=4)
    assert [layer.rank for layer in model.layers(X)] == [(4, 4)] * 3
    assert_close(nnx.jit(lambda model: model(X))(model), model.densify()(X))


def test_a_stack_is_taken_whole_or_not_at_all():
    reasons = [layer.reason for layer in robustlr.layers(scanned, DENSE, X, rank=2, where="w/[12]")]
    assert reasons == ["`where` leaves it out", *["another layer of its stack does"] * 2]

    def nested(w, x):
        return jax.lax.scan(lambda x, pair: (jax.lax.scan(lambda x, w: (x @ w, None), x, pair)[0], None), x, w)[0]

    params = robustlr.factorize(nested, normal(2, 2, 20, 20), X, rank=2)
    listed = robustlr.layers(nested, params, X)
    assert [(layer.path, layer.dense_multiply_adds) for layer in listed[1:3]] == [("0/1", 2000), ("1/0", 2000)]
    assert_close(robustlr.factored(nested)(params, X), nested(robustlr.densify(params), X))
    with pytest.raises(ValueError, match="'w' is used by `dot_general`"):
        robustlr.factored(lambda p: X @ p["w"])(robustlr.factorize(scanned, DENSE, X, rank=2))


@pytest.mark.parametrize(
    "transform",
    [robustlr.optim.dlrt(optax.adam(0.01)), optax.MultiSteps(robustlr.optim.dlrt(optax.sgd(0.1)), 2), optax.adam(0.01)],
    ids=["dlrt", "MultiSteps", "adam"],
)
def test_an_nnx_optimizer_keeps_the_structure_of_its_state(transform):
    model = models.Factored(Blocks(), X, rank=4)
    optimizer = nnx.Optimizer(model, transform, wrt=nnx.Param)
    before = jax.tree.structure(optimizer.opt_state)

    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: model(X).sum())(model))
        assert all(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(optimizer.opt_state))
        return optimizer

    assert jax.tree.structure(nnx.eval_shape(step, model, optimizer).opt_state) == before

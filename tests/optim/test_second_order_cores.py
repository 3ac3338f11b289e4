"""The second-order and min-max optimizers inside `dlrt`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import robustlr
from robustlr import models, ode, optim
from robustlr.optim._basis import Rotation
from robustlr.optim._eigenbasis import LayerState
from tests.helpers import KEY, assert_close, everything, normal, orthonormal

X = normal(32, 12)
TARGET = X + jnp.tanh(X @ normal(12, 2)) @ normal(2, 12) / 2


def model(params, x):
    return ode.solve(lambda t, x: jnp.tanh(x @ params["kernel"] + params["bias"]), x, solver="euler")


def loss(params):
    return jnp.square(robustlr.factored(model)(params, X) - TARGET).sum(1).mean()


def test_the_preconditioner_and_the_adversary_turn_with_a_core():
    turn = lambda matrix: (left.T @ matrix[:-1].reshape(2, 3, 4) @ right).reshape(6, 4)
    left, right, gradient = orthonormal(3, 3), orthonormal(4, 4), normal(7, 4)
    before = LayerState(
        orthonormal(7, 7), orthonormal(4, 4, 1), normal(7, 4, seed=1) ** 2 + 1, True, normal(7, 4, seed=2)
    )
    after = jax.jit(LayerState.following)(before, Rotation(left, right, jnp.array([2, 4])))
    step = lambda state, gradient: state.rotate_out(state.rotate_in(gradient) / state.table)
    turned = gradient.at[:-1].set(turn(gradient)).at[-1].set(gradient[-1] @ right)
    assert_close(step(after, turned)[:-1], turn(step(before, gradient)))
    assert_close(after.adversary[:-1], turn(before.adversary) * (np.arange(6) % 3 < 2)[:, None])


def test_a_bias_descends_plainly_even_beside_a_core_as_wide_as_itself():
    params = {"kernel": normal(12, 12), "bias": normal(12)}
    params = robustlr.factorize(model, params, X, rank=2, capacity=12, where=everything)
    grads, curvature = jax.jit(optim.grad_and_curvature(loss, batch_size=32))(params)
    grads, cores = ({"kernel": tree["kernel"].S, "bias": tree["bias"]} for tree in (grads, params))
    optimizer = optim.gtsono(0.05)
    updates, state = jax.jit(optimizer.update)(grads, optimizer.init(cores), cores, curvature=curvature)
    assert cores["kernel"].shape == (12, 12) and not optim.adversary(state, cores)["bias"].any()
    assert_close(updates["bias"], -0.05 * grads["bias"])


@pytest.mark.parametrize("inner", [optim.gtsono(0.05), pytest.param(optim.gda(0.2), marks=pytest.mark.slow)])
def test_a_game_trains_the_cores_of_a_field_and_goes_on_after_a_resize(inner):
    optimizer = optim.dlrt(inner, beta=0, tolerance=0.2, coefficient_steps=4)
    params = {"kernel": normal(12, 2, seed=1) @ normal(2, 12, seed=1) / 8, "bias": jnp.zeros(12)}
    params = robustlr.factorize(model, params, X, rank=4, where=everything)

    @jax.jit
    def step(params, state):
        grads, curvature = optim.grad_and_curvature(loss, batch_size=32)(params)
        updates, state = optimizer.update(grads, state, params, curvature=curvature)
        return optax.apply_updates(params, updates), state

    def whole_adversary(params, state):
        return params["kernel"].U @ optim.adversary(state, params)["kernel"] @ params["kernel"].V.T

    first, state = jax.jit(loss)(params), optimizer.init(params)
    for _ in range(200):
        params, state = step(params, state)
    smaller, fitted = optim.resize(params, state)
    assert smaller["kernel"].S.size < params["kernel"].S.size and whole_adversary(params, state).any()
    assert_close(whole_adversary(smaller, fitted), whole_adversary(params, state))
    assert jax.tree.map(jnp.shape, jax.eval_shape(step, smaller, fitted)) == jax.tree.map(jnp.shape, (smaller, fitted))
    assert jax.jit(loss)(smaller) < 0.4 * first


@pytest.mark.slow
def test_an_nnx_optimizer_takes_the_curvature():
    module = models.Factored(models.create(KEY, "ode-mlp", (12,), 2, width=0.25), X, rank=4)
    optimizer, y = nnx.Optimizer(module, optim.dlrt(optim.gtsono(0.05)), wrt=nnx.Param), np.int32(X[:, 0] > 0)

    @functools.partial(nnx.jit, static_argnums=2)
    def step(module, optimizer, refresh):
        graphdef, params, rest = nnx.split(module, nnx.Param, ...)

        def loss(params):
            value = optax.softmax_cross_entropy_with_integer_labels(nnx.merge(graphdef, params, rest)(X), y).mean()
            return value, value

        grads, curvature, value = optim.grad_and_curvature(loss, batch_size=32, has_aux=True)(params)
        optimizer.update(module, grads, curvature=curvature if refresh else None)
        return value

    losses = [step(module, optimizer, index % 10 == 0) for index in range(40)]
    assert losses[-1] < 0.2 * losses[0]
    layers = optimizer.opt_state.inner_state.layers
    assert len(layers) == 4 and all(layer.known[0] for layer in layers.values())

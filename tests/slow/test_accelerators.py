"""Every method's step lowers for TPU and CUDA, and gives under pmap what it gives on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import robustlr
from experiments.accelerators.steps import METHODS
from robustlr import federated, multiindex, objectives, ode, optim, privacy
from tests.federated import problems
from tests.helpers import KEY, assert_close, mlp, mlp_params, normal

pytestmark = [pytest.mark.slow, pytest.mark.cpu]
X, Y = normal(16, 6), jnp.arange(16) % 3


@pytest.mark.parametrize("method", METHODS)
def test_the_step_lowers_with_its_decompositions(method):
    function, shapes = METHODS[method](jax.devices())
    for platform in ("tpu", "cuda"):
        module = function.trace(*shapes).lower(lowering_platforms=(platform,)).as_text()
        assert ("cusolver" in module) == (platform == "cuda") and "lapack" not in module and "HIGHEST" in module


def test_the_robust_regression_lowers():
    fit = jax.jit(lambda x, y: multiindex.two_phase(KEY, x, y, eps=0.5).losses)
    assert jax.export.export(fit, platforms=["tpu", "cuda"])(X, X[:, 0]).out_avals[0].shape == (1000,)


def flow(params, x):
    return ode.solve(lambda t, h: jnp.tanh(h @ params["field"]), x, solver="euler", steps=2) @ params["last"]


@pytest.mark.parametrize("method", ["robust-dlrt with elle-a", "gtsono"])
def test_pmap(method):
    if second_order := method == "gtsono":
        model, params = flow, {"field": normal(6, 6) / 3, "last": normal(6, 3)}
        optimizer, objective = optim.gtsono(0.01), objectives.Objective("clean", eps=0.0, bounds=None)
    else:
        model, params = robustlr.factored(mlp), robustlr.factorize(mlp, mlp_params(), X, rank=3)
        optimizer = optim.dlrt(optax.sgd(0.1), beta=0.075, coefficient_steps=2)
        objective = objectives.Objective("fgsm", eps=0.3, bounds=None, penalty="elle-a")

    def train(x, y, axis="d"):
        def step(carry, _):
            params, state, own = carry
            grads, own, info = objective.grad(KEY, model, params, own, x, y, axis_name=axis, curvature=second_order)
            updates, state = optimizer.update(grads, state, params, curvature=info.curvature)
            return (optax.apply_updates(params, updates), state, own), info.loss

        (trained, *_), losses = jax.lax.scan(step, (params, optimizer.init(params), objective.init(x)), length=6)
        return trained, losses

    replicas = jax.pmap(train, "d")(X.reshape(4, 4, 6), Y.reshape(4, 4))
    for leaf in jax.tree.leaves(replicas):
        np.testing.assert_array_equal(leaf, np.broadcast_to(leaf[0], leaf.shape))
    shared, alone = jax.tree.map(lambda x: x[0], replicas), jax.jit(functools.partial(train, axis=None))(X, Y)
    assert shared[1][-1] < shared[1][0]
    # Each device draws ELLE's points for itself, which moves the penalised run a little.
    assert_close(*map(robustlr.densify, (shared, alone)), 1e-4 if second_order else 0.02)


def test_a_private_round_under_pmap():
    federation, keys = federated.Federation("fedsvd", also="head"), jax.random.split(KEY)
    adapted = robustlr.adapt(KEY, problems.model, problems.dense_params(), X, rank=2, where="kernel")
    params, message = federation.init(adapted)

    def one_round(key, rows):
        gradient = functools.partial(privacy.gradient, data=rows, sample_rate=0.5, clip=0.1, noise_multiplier=1.0)
        update, _ = federation.client_step(key, params, message, problems.loss, gradient, optax.sgd(0.5), steps=2)
        after = federation.server_step(KEY, params, message, jax.lax.all_gather(update, "clients"))
        return robustlr.densify(federation.model(params, after))

    rows = problems.X, problems.Y
    assert_close(jax.pmap(one_round, "clients")(keys, rows), jax.vmap(one_round, axis_name="clients")(keys, rows))


def test_the_robust_regression_under_pmap():
    def losses(eps):
        return multiindex.two_phase(KEY, X, X[:, 0], eps=eps, features=normal(4, 6), steps=5).losses

    radii = jnp.array([0.1, 0.5])
    assert_close(jax.pmap(losses)(radii), jax.vmap(losses)(radii))

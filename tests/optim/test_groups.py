"""Layers in groups, as a GPU and a TPU take them, beside each layer alone on a CPU."""

import jax
import jax.numpy as jnp
import optax
import pytest

import robustlr
from robustlr import optim
from robustlr.optim._groups import in_groups
from tests.helpers import assert_close, convolve, everything, normal

X = normal(16, 4, 4, 12)
DENSE = {"a": normal(3, 3, 12, 12) / 9, "b": normal(3, 3, 12, 12, seed=1) / 9, "w": normal(2, 12, 12) / 3}


def test_each_layer_gets_its_own_result():
    arrays = {"one": normal(3), "stack/*": normal(2, 3), "other": normal(4), "experts/*/*": normal(2, 3, 3)}
    assert_close(in_groups(jnp.cumsum, arrays), {path: x.cumsum(-1) for path, x in arrays.items()})


def model(params, x):
    x = convolve(jnp.tanh(convolve(x, params["a"])), params["b"])
    return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["w"])[0]


def trained():
    optimizer = optim.dlrt(optax.sgd(0.5, 0.9), beta=0.01, coefficient_steps=1, align=False)

    @jax.jit
    def step(params, state):
        grads = jax.grad(lambda p: jnp.mean((robustlr.factored(model)(p, X) - X) ** 2))(params)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = robustlr.factorize(model, DENSE, X, rank=3, where=everything)
    params, state = step(*step(*step(params, optimizer.init(params))))
    return robustlr.densify(params), optim.ranks(state)


@pytest.mark.cpu
def test_a_gpus_batches_train_as_a_cpus_loops_do(monkeypatch):
    expected = trained()
    monkeypatch.setattr(
        jax.lax, "platform_dependent", lambda *args, default, cuda=None, cpu=None: (cuda or default)(*args)
    )
    assert_close(trained(), expected, 1e-4)

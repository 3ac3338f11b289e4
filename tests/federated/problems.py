"""Two clients with a few rows each, and a round of any federation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import robustlr
from tests.helpers import KEY, normal

X, Y = np.asarray(normal(2, 8, 6)), np.asarray(normal(2, 8, 3))
WEIGHTS = np.array([0.25, 0.75])
RATE = 0.25


def model(params, x):
    return jnp.tanh(x @ params["kernel"]) @ params["head"]


def dense_params():
    return {"kernel": np.asarray(normal(6, 9)) / 2, "head": np.asarray(normal(9, 3)) / 3}


def loss(params, example, key=None):
    return jnp.square(robustlr.factored(model)(params, example[0]) - example[1]).mean()


def whole_gradient(key, loss_fn, trained, data):
    return jax.grad(loss_fn)(trained, data, key), ()


def round_of(federation, *, steps=2, weights=WEIGHTS):
    """A compiled function from the start and a message to the next round's message, and the last updates."""

    def client(params, message, data, previous):
        gradient = functools.partial(whole_gradient, data=data)
        options = {"steps": steps, "previous": previous}
        return federation.client_step(KEY, params, message, loss, gradient, optax.sgd(RATE), **options)[0]

    @jax.jit
    def run(params, message):
        updates = None
        for _ in federation.exchanges(steps):
            updates = jax.vmap(functools.partial(client, params, message))((X, Y), updates)
            message = federation.server_step(jax.random.fold_in(KEY, message.round), params, message, updates, weights)
        return message, updates

    return run

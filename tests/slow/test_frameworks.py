"""Equinox, Haiku and Keras models train on factors. The quick tests run the manual's Equinox example."""

import jax
import numpy as np
import optax
import pytest
from sklearn.datasets import load_digits

import robustlr
from tests.frameworks import assert_small_and_accurate
from tests.helpers import KEY, assert_close
from tests.manual import PAGES, blocks, execute

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _keras_on_jax(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))


@pytest.mark.parametrize("library", ["haiku", "keras"])
def test_the_manuals_example_gives_a_small_accurate_model(library):
    page = PAGES["docs/adopting.md"]
    (loop,) = (block for block in blocks(page, "python") if "def train_small" in block)
    (example,) = (block for block in blocks(page, "py") if f"import {library}" in block)
    assert_small_and_accurate(execute([loop, example], library))


def equinox_convnet(x):
    import equinox as eqx

    class Net(eqx.Module):
        first: eqx.nn.Conv2d
        second: eqx.nn.Conv2d
        norm: eqx.nn.BatchNorm
        head: eqx.nn.MLP

        def __init__(self, keys):
            self.first = eqx.nn.Conv2d(1, 16, 3, key=keys[0])
            self.second = eqx.nn.Conv2d(16, 24, 3, stride=2, key=keys[1])
            self.norm = eqx.nn.BatchNorm(24, "batch", mode="batch")
            self.head = eqx.nn.MLP(96, 10, 64, depth=1, key=keys[2])

        def __call__(self, x, state):
            x, state = self.norm(self.second(jax.nn.relu(self.first(x.transpose(2, 0, 1)))), state)
            return self.head(jax.nn.relu(x).ravel()), state

    net, state = eqx.nn.make_with_state(Net)(jax.random.split(KEY, 3))
    params, static = eqx.partition(net, eqx.is_inexact_array)

    def forward(params, state, x):
        return jax.vmap(eqx.combine(params, static), (0, None), (0, None), axis_name="batch")(x, state)

    return forward, params, state


def haiku_convnet(x):
    import haiku as hk

    def net(x):
        x = jax.nn.relu(hk.Conv2D(16, 3)(x))
        x = jax.nn.relu(hk.BatchNorm(True, True, 0.9)(hk.Conv2D(24, 3, 2)(x), is_training=True))
        return hk.nets.MLP([64, 10])(x.reshape(len(x), -1))

    transformed = hk.without_apply_rng(hk.transform_with_state(net))
    return transformed.apply, *transformed.init(KEY, x)


def keras_convnet(x):
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    convolutions = layers.Conv2D(16, 3, activation="relu"), layers.Conv2D(24, 3, 2), layers.BatchNormalization()
    head = layers.ReLU(), layers.Flatten(), layers.Dense(64, "relu"), layers.Dropout(0.1), layers.Dense(10)
    net = keras.Sequential([keras.Input(x.shape[1:]), *convolutions, *head])
    params, state = ([v.value for v in part] for part in (net.trainable_variables, net.non_trainable_variables))
    return lambda params, state, x: net.stateless_call(params, state, x, training=True), params, state


@pytest.mark.parametrize("build", [equinox_convnet, haiku_convnet, keras_convnet])
def test_a_convolutional_network_with_batch_norm_trains_on_factors(build):
    x, y = load_digits(return_X_y=True)
    x = (x / 16).astype(np.float32).reshape(-1, 8, 8, 1)
    forward, params, first_rest = build(x[:2])
    params, rest = robustlr.factorize(forward, params, first_rest, x[:2], rank=8), first_rest
    optimizer = robustlr.optim.dlrt(optax.adamw(1e-2), beta=0.003)
    state = optimizer.init(params)

    @jax.jit
    def step(params, rest, state, x, y):
        def loss(params):
            logits, new_rest = robustlr.factored(forward)(params, rest, x)
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), new_rest

        grads, new_rest = jax.grad(loss, has_aux=True)(params)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), new_rest, state

    for n in range(90):
        params, rest, state = step(params, rest, state, x[n % 15 : 1500 : 15], y[n % 15 : 1500 : 15])
    small = robustlr.optim.compact(params, state)
    logits, _ = jax.jit(robustlr.factored(forward))(small, rest, x[1500:])

    assert [layer.rank is not None for layer in robustlr.layers(forward, small, rest, x[:2])] == [0, 1, 1, 0]
    assert (logits.argmax(-1) == y[1500:]).mean() > 0.8
    assert not any(map(np.array_equal, jax.tree.leaves(rest), jax.tree.leaves(first_rest)))
    assert_close(logits, jax.jit(forward)(robustlr.densify(small), rest, x[1500:])[0])

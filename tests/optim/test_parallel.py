"""Over a whole cycle, four devices give what one does, on a model with synchronised BatchNorm."""

import functools

import jax
import numpy as np
import optax
import pytest
from flax import linen as nn
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import robustlr
from tests.helpers import KEY, assert_close, normal

OPTIMIZER = robustlr.optim.dlrt(optax.adamw(1e-3), beta=0.075, tolerance=0.2)
BATCHES = [(normal(32, 6, 6, 3, seed=i), np.random.default_rng(i).integers(5, size=32)) for i in range(10)]


class Net(nn.Module):
    axis: str | None = None

    @nn.compact
    def __call__(self, x):
        for width in (12, 16):
            x = nn.Conv(width, (3, 3), use_bias=False)(x)
            x = nn.gelu(nn.BatchNorm(use_running_average=False, momentum=0.9, axis_name=self.axis)(x))
        return nn.Dense(5)(nn.gelu(nn.Dense(24)(x.mean((1, 2)))))


def forward(params, stats, x, axis=None):
    return Net(axis).apply({"params": params, **stats}, x, mutable=["batch_stats"])


def step(carried, x, y, axis=None):
    params, stats, state = carried

    def loss(params):
        logits, new_stats = robustlr.factored(forward)(params, stats, x, axis)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), new_stats

    (value, stats), grads = jax.value_and_grad(loss, has_aux=True)(params)
    if axis:
        value, grads = jax.lax.pmean((value, grads), axis)
    updates, state = OPTIMIZER.update(grads, state, params)
    return (optax.apply_updates(params, updates), stats, state), value


@functools.cache
def start():
    stats = jax.jit(Net().init)(KEY, BATCHES[0][0])
    params = robustlr.factorize(forward, stats.pop("params"), stats, BATCHES[0][0], rank=4)
    return params, stats, OPTIMIZER.init(params)


def cycle(step, carried, place=lambda batch: batch, gather=lambda tree: tree):
    losses = []
    for batch in BATCHES:
        carried, loss = jax.block_until_ready(step(carried, *place(batch)))
        losses.append(loss)
    (params, stats, state), losses = gather(jax.device_get((carried, losses)))
    return robustlr.densify(params), stats, robustlr.optim.ranks(state), losses


@pytest.fixture(scope="module")
def one_device():
    return cycle(jax.jit(step), start())


@pytest.mark.cpu
def test_sharded_jit(one_device):
    mesh = jax.make_mesh((4,), ("data",), axis_types=(AxisType.Auto,))
    place = functools.partial(jax.device_put, device=NamedSharding(mesh, P("data")))
    assert_close(cycle(jax.jit(step), jax.device_put(start(), NamedSharding(mesh, P())), place), one_device, 1e-4)


@pytest.mark.cpu
def test_pmap(one_device):
    def first_of_identical_replicas(x):
        np.testing.assert_array_equal(x, np.broadcast_to(x[0], x.shape))
        return x[0]

    actual = cycle(
        jax.pmap(functools.partial(step, axis="data"), "data"),
        jax.tree.map(lambda x: np.stack([x] * 4), start()),
        place=lambda batch: [np.reshape(a, (4, -1, *a.shape[1:])) for a in batch],
        gather=lambda tree: jax.tree.map(first_of_identical_replicas, tree),
    )
    assert_close(actual, one_device, 1e-4)

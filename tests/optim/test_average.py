import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import robustlr
from robustlr import optim
from robustlr.weights import with_capacity
from tests.helpers import assert_close, assert_orthonormal, low_rank, normal, orthonormal


def dense_average(trees, decay):
    weights = decay ** np.arange(len(trees))[::-1]
    return jax.tree.map(lambda *leaves: np.average(leaves, 0, weights), *map(robustlr.densify, trees))


def averaged(averager, trees):
    state, update = averager.init(trees[0]), jax.jit(averager.update)
    for tree in trees:
        mean, state = update(tree, state)
    return mean


def unrelated(seed):
    """Rank 2, with bases of its own and room for three such."""
    core = jnp.pad(normal(3, 2, 2, seed=seed), [(0, 0), (0, 4), (0, 5)])
    convolution = robustlr.Tucker(orthonormal(8, 6, seed), core, orthonormal(16, 7, seed))
    return {"conv": convolution, "w": low_rank(normal(2, 2, seed=seed), 9, 20, 6, seed), "b": normal(3, seed=seed)}


AVERAGER = optim.average(0.7)
UPDATE = jax.jit(AVERAGER.update)


@settings(max_examples=10)
@given(st.lists(st.integers(0, 1000), min_size=1, max_size=3))
def test_it_is_the_average_of_the_kernels_while_that_fits_the_capacity(seeds):
    trees = list(map(unrelated, seeds))
    state = AVERAGER.init(unrelated(5000))
    for tree in trees:
        mean, state = UPDATE(tree, state)
    assert_close(robustlr.densify(mean), dense_average(trees, 0.7))
    assert_orthonormal(mean["conv"])
    assert_orthonormal(mean["w"])


def test_every_skips_calls_and_spans_them_with_its_decay():
    trees = [unrelated(seed)["w"] for seed in range(8)]
    assert_close(averaged(optim.average(0.9, every=3), trees).dense(), dense_average(trees[::3], 0.9**3))


def test_beyond_its_capacity_it_keeps_the_leading_directions_and_follows_a_resize():
    trees = [low_rank(np.diag([3, 2]), 9, 8, 4, 0), with_capacity(low_rank(np.diag([4, 1]), 9, 8, 4, 5), (2, 2))]
    left, values, right = np.linalg.svd(dense_average(trees, 0.7))
    assert_close(averaged(AVERAGER, trees).dense(), left[:, :2] * values[:2] @ right[:2])


def test_it_averages_the_noise_out_of_unaligned_training():
    target = low_rank(np.diag([3, 2]), 12, 10, seed=3).dense()
    optimizer, averager = optim.dlrt(optax.sgd(0.3), coefficient_steps=1, align=False), optim.average(0.97)

    def step(carry, key):
        weight, state, kept = carry
        noisy = target + 0.1 * jax.random.normal(key, target.shape)
        updates, state = optimizer.update(jax.grad(lambda w: jnp.sum((w.dense() - noisy) ** 2))(weight), state, weight)
        weight = optax.apply_updates(weight, updates)
        return (weight, state, averager.update(weight, kept)[1]), weight.dense()

    start = low_rank(np.eye(2), 12, 10, 4)
    keys = jax.random.split(jax.random.key(0), 300)
    (last, state, kept), kernels = jax.lax.scan(step, (start, optimizer.init(start), averager.init(start)), keys)
    mean = optim.compact(kept.average, state)
    assert mean.S.shape == (2, 2)
    assert_close(mean.dense(), dense_average(list(kernels), 0.97), 5e-3)
    assert jnp.linalg.norm(mean.dense() - target) < 0.7 * jnp.linalg.norm(last.dense() - target)


def test_narrow_floats_are_averaged_wide_and_counters_are_not():
    trees = [{"w": jnp.full(2, value, jnp.bfloat16), "count": jnp.int32(value)} for value in [256] * 900 + [258] * 2000]
    mean = averaged(optim.average(0.999), trees)
    assert mean["w"].dtype == jnp.bfloat16 and mean["w"].tolist() == [258, 258] and mean["count"] == 258


def test_a_place_in_the_optimizers_chain_is_refused():
    chained, params = optax.chain(optax.adam(0.1), AVERAGER), normal(3)
    with pytest.raises(ValueError, match="In a chain, average would get the updates"):
        chained.update(params, chained.init(params), params)


def test_adapters_are_refused():
    params = robustlr.adapt(
        jax.random.key(0), lambda w, x: x @ w["a"], {"a": normal(6, 6)}, normal(1, 6), rank=2, where="a"
    )
    with pytest.raises(TypeError, match="'a' is a LoRA"):
        AVERAGER.init(params)

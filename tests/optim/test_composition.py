"""Whatever is put around an optimizer either works or is refused."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import robustlr
from robustlr import optim
from robustlr.optim._basis import Rotation, aligned
from tests.helpers import assert_close, assert_orthonormal, low_rank, normal, orthonormal

DENSE = {"w": normal(7, 6), "b": normal(6)}
FACTORS = {"w": low_rank(np.diag([3, 2]), 7, 6), "b": normal(6)}
OPTIMIZERS = {
    "dlrt": (optim.dlrt(optax.sgd(0.1)), FACTORS),
    "condlr": (optim.condlr(0.1), FACTORS),
    "stiefel": (optim.stiefel(0.1), DENSE),
    "gda": (optim.gda(0.1), DENSE),
    "gtsono": (optim.gtsono(0.1), DENSE),
}
DLRT = OPTIMIZERS["dlrt"][0]
AVERAGE = optax.GradientTransformation(
    lambda params: params,
    lambda updates, mean, params: (updates, optax.incremental_update(optax.apply_updates(params, updates), mean, 0.05)),
)


def trace_step(optimizer, params):
    return jax.eval_shape(lambda p: optimizer.update(p, optimizer.init(p), p), params)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_constrained_optimizer_refuses_a_later_transform_and_a_wrapper(name):
    optimizer, params = OPTIMIZERS[name]
    with pytest.raises(ValueError, match=f"{name} must come last in a chain.*'[wb]'"):
        trace_step(optax.chain(optimizer, optax.scale(0.5)), params)
    with pytest.raises(ValueError, match=f"schedule_free cannot wrap {name}"):
        trace_step(optax.contrib.schedule_free(optimizer, 0.1), params)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(DLRT, optax.scale_by_learning_rate(optax.constant_schedule(0.1))),
        optax.chain(DLRT, optax.identity(), optax.clip_by_global_norm(1.0)),
        optax.chain(optax.chain(DLRT), optax.add_decayed_weights(0.1)),
        optax.named_chain(("first", DLRT), ("then", optax.ema(0.9))),
        optax.chain(optax.apply_if_finite(optax.MultiSteps(DLRT, 2), 3), optax.scale(-1)),
        optax.MultiSteps(optax.chain(DLRT, optax.trace(0.9)), 2),
        optax.chain(DLRT, optax.masked(optax.scale(2.0), {"w": True, "b": False})),
        optax.chain(DLRT, DLRT),
        optax.contrib.mechanize(DLRT),
        optax.contrib.sam(DLRT, optax.sgd(0.1)),
        optax.conditionally_transform(DLRT, lambda step: step > 3),
    ],
)
def test_what_would_change_the_updates_of_dlrt_is_refused(optimizer):
    with pytest.raises(ValueError, match="would not stay orthonormal. Put scaling"):
        trace_step(optimizer, FACTORS)


def test_lookahead_and_a_second_dlrt_are_refused_also_without_jit():
    optimizer, params = optax.lookahead(DLRT, 5, 0.5), optax.LookaheadParams.init_synced(FACTORS)
    with pytest.raises(ValueError, match="lookahead cannot wrap dlrt"):
        optimizer.update(FACTORS, optimizer.init(params), params)
    with pytest.raises(ValueError, match="itself a dlrt"):
        optim.dlrt(DLRT)
    with pytest.raises(ValueError, match="cannot be another dlrt"):
        optim.dlrt(optax.chain(optax.clip(1.0), DLRT)).init(FACTORS)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.named_chain(("clip", optax.clip_by_global_norm(1.0)), ("step", DLRT)),
        optax.chain(DLRT, optax.identity(), AVERAGE),
        optax.chain(optax.masked(DLRT, {"w": True, "b": False}), optax.masked(optax.sgd(1.0), {"w": False, "b": True})),
        optax.apply_if_finite(optax.MultiSteps(optax.chain(optax.clip(1.0), DLRT), 2), 3),
        optax.conditionally_mask(DLRT, lambda step: step > 3),
    ],
)
def test_what_leaves_the_updates_alone_is_accepted(optimizer):
    after = jax.eval_shape(
        lambda p: TrainState.create(apply_fn=None, params=p, tx=optimizer).apply_gradients(grads=p), FACTORS
    )
    assert jax.tree.map(jnp.shape, after.params) == jax.tree.map(jnp.shape, FACTORS)


def test_labels_leaf_by_leaf_freeze_a_whole_weight_but_cannot_divide_one():
    params = {"w": low_rank(np.diag([3, 2]), 7, 6, capacity=5), "held": FACTORS["w"]}

    def freezing(part):
        labels = jax.tree.map_with_path(lambda path, _: part in jax.tree_util.keystr(path), params)
        return optax.partition({False: DLRT, True: optax.sgd(0.0, 0.9)}, labels)

    optimizer = freezing("held")
    updates, state = jax.jit(optimizer.update)(params, optimizer.init(params), params)
    after, state = optim.resize(optax.apply_updates(params, updates), state)
    assert_close(after["held"], params["held"], 0)
    assert after["w"].S.shape == (4, 4) and np.abs(after["w"].dense() - params["w"].dense()).max() > 0.01
    trace_step(optimizer, after)
    with pytest.raises(ValueError, match="separates the factors of 'held'"):
        freezing(".S").init(params)


def test_an_average_of_the_parameters_is_close_to_the_average_of_the_kernels():
    target, noise = normal(30, 6) @ normal(6, 20) / 5, normal(200, 30, 20) / 5
    weight = low_rank(np.eye(6), 30, 20, capacity=13)
    optimizer = optax.chain(optim.dlrt(optax.adam(0.03), coefficient_steps=4), AVERAGE)

    def step(carry, noise):
        weight, state, kernel = carry
        grads = jax.grad(lambda w: jnp.sum((w.dense() - target - noise) ** 2))(weight)
        updates, state = optimizer.update(grads, state, weight)
        weight = optax.apply_updates(weight, updates)
        return (weight, state, 0.95 * kernel + 0.05 * weight.dense()), None

    weight, state, kernel = jax.lax.scan(step, (weight, optimizer.init(weight), weight.dense()), noise)[0]
    compacted, resized = optim.compact(state[1], state), optim.resize(weight, state)[1][1]
    assert_orthonormal(compacted)
    assert len(resized.S) == 12
    for average in (state[1], compacted, resized):
        assert np.linalg.norm(average.dense() - kernel) < 0.25 * np.linalg.norm(weight.dense() - kernel)


@pytest.mark.parametrize("rank", [1, 3, 5, 6])
@pytest.mark.parametrize("vectors", [orthonormal(6, 6), jnp.eye(6)[::-1]], ids=["random", "all new"])
def test_alignment_keeps_the_span_and_forgets_which_basis_of_it_came(vectors, rank):
    mixed = vectors.at[:, :rank].set(vectors[:, :rank] @ orthonormal(rank, rank, 1))
    left, right, _ = aligned(Rotation(vectors, mixed, jnp.array([rank, rank])))
    assert_close(left.T @ left, np.eye(6))
    assert_close(left[:, :rank] @ left[:, :rank].T, vectors[:, :rank] @ vectors[:, :rank].T)
    if np.linalg.matrix_rank(vectors[:rank, :rank]) == rank:
        assert_close(left, right)


def test_without_alignment_a_truncated_core_is_diagonal_also_after_a_resize():
    weight = low_rank(normal(3, 3), 7, 6, capacity=5)
    weight, state = optim.resize(weight, optim.dlrt(optax.sgd(0.1), tolerance=0.0, align=False).init(weight))
    assert_close(weight.S, np.diag(np.linalg.svd(weight.S, compute_uv=False)))
    assert type(state) is type(optim.dlrt(optax.sgd(0.1), align=False).init(weight))


@pytest.mark.parametrize("name", [*OPTIMIZERS, "reset"][1:])
def test_a_state_for_narrower_parameters_does_not_broadcast(name):
    optimizer, params = OPTIMIZERS.get(name, (optim.dlrt(optax.sm3(0.1), moments="reset"), FACTORS))
    narrow = params | {"w": normal(1, 6) if params is DENSE else low_rank([[1]], 7, 6)}
    with pytest.raises(ValueError, match="state was made for"):
        jax.eval_shape(functools.partial(optimizer.update, params), optimizer.init(narrow), params)


def test_stiefel_refuses_factors_that_its_mask_does_not_leave_out():
    with pytest.raises(ValueError, match="'w/U' is part of a factorised"):
        optim.stiefel(0.1).init(FACTORS)
    assert isinstance(optim.stiefel(0.1, mask={"w": False, "b": True}).init(FACTORS).trace["w"], robustlr.LowRank)

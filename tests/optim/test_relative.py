import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import robustlr
from robustlr import optim
from tests.helpers import assert_close, assert_orthonormal, convnet, convnet_params, low_rank, normal

X, Y = normal(16, 6, 6, 2), jnp.arange(16) % 3
START = robustlr.factorize(convnet, convnet_params(), X[:1], rank=4)
INNER = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(0.01, weight_decay=0.1))
OUTPUTS = {name: kernel.shape[-1] for name, kernel in START.items()}
OPTIMIZER = optim.relative(optim.dlrt(INNER, beta=0.05, tolerance=0.55, coefficient_steps=2), scale=2, outputs=OUTPUTS)


def times(params, factors):
    def scaled(leaf, factor):
        return leaf * factor if isinstance(leaf, jax.Array) else dataclasses.replace(leaf, S=leaf.S * factor)

    return {name: scaled(leaf, factors[name]) for name, leaf in params.items()}


@jax.jit
def step(params, state, factors):
    """The model divides each kernel by its factor, as BatchNorm would."""

    def loss(params):
        logits = robustlr.factored(convnet)(times(params, {name: 1 / f for name, f in factors.items()}), X)
        return optax.softmax_cross_entropy_with_integer_labels(logits, Y).mean()

    updates, state = OPTIMIZER.update(jax.grad(loss)(params), state, params)
    return optax.apply_updates(params, updates), state


def trained(factors):
    params = times(START, factors)
    state = jax.jit(OPTIMIZER.init)(params)
    for _ in range(3):
        params, state = step(params, state, factors)
    return params, state


@settings(max_examples=10)
@given(st.fixed_dictionaries(dict.fromkeys(START, st.floats(0.05, 10))))
def test_training_is_the_same_however_each_kernel_is_rescaled(factors):
    (plain, plain_state), (params, state) = trained(dict.fromkeys(START, 1.0)), trained(factors)
    assert_close(optim.ranks(state), optim.ranks(plain_state), 0)
    assert_close(robustlr.densify(times(params, {name: 1 / f for name, f in factors.items()})), robustlr.densify(plain))
    for path, (rows, columns) in optim.ranks(state).items():
        assert_orthonormal(params[path])
        assert not params[path].S[..., rows:, :].any() and not params[path].S[..., columns:].any()
    assert optim.compact(params, state)["hidden"].S.shape < (4, 4)


def test_a_step_of_descent_has_its_closed_form():
    params = {"kernel": 3 * jnp.ones((2, 5)), "empty": jnp.zeros((2, 5)), "bias": 7 * jnp.ones(5)}
    optimizer = optim.relative(optax.sgd(0.1), scale=2.0, outputs={"kernel": 5, "empty": 5})
    updates, _ = optimizer.update(jax.tree.map(jnp.ones_like, params), optimizer.init(params), params)
    unit = np.sqrt(90 / (2 * 5)) / 2
    assert_close(
        updates, {"kernel": np.full((2, 5), -0.1 * unit**2), "empty": np.full((2, 5), -0.1), "bias": np.full(5, -0.1)}
    )


def test_outputs_choose_the_kernels_and_say_which_side_counts():
    params = {"flipped": jnp.ones((8, 2)), "table": jnp.ones((8, 2))}
    optimizer = optim.relative(optax.sgd(1.0), outputs={"flipped": 2 * 8})
    updates, _ = optimizer.update(params, optimizer.init(params), params)
    assert_close(updates, {"flipped": np.full((8, 2), -0.5), "table": np.full((8, 2), -1.0)})


def test_by_default_a_small_new_head_keeps_its_full_steps():
    params = {"hidden": low_rank(np.diag([30, 20]), 9, 8), "head": 1e-3 * normal(8, 3)}
    optimizer = optim.relative(optax.sgd(0.1))
    updates, _ = optimizer.update(jax.tree.map(jnp.ones_like, params), optimizer.init(params), params)
    assert_close(updates["head"], np.full((8, 3), -0.1))
    assert_close(updates["hidden"].S, np.full((2, 2), -0.1 * 1300 / 16))


def test_it_trains_an_nnx_model_and_resizes():
    model = nnx.Dict(w=nnx.Param(low_rank(np.diag([30, 20, 0.01]), 9, 8, 6)))
    optimizer = nnx.Optimizer(model, optim.relative(optim.dlrt(optax.adam(0.01), coefficient_steps=1)), wrt=nnx.Param)
    for _ in range(2):
        optimizer.update(model, nnx.grad(lambda model: jnp.sum(model["w"].get_value().dense() ** 2))(model))
    params, _ = optim.resize(nnx.state(model), optimizer.opt_state)
    assert jax.tree.leaves(params)[1].shape == (4, 4)


def test_naming_a_dense_kernel_leaves_the_factorised_ones_covered():
    params = {"dense": normal(4, 5), "small": low_rank(0.05 * np.eye(2), 6, 5), "large": low_rank(10 * np.eye(2), 6, 5)}
    optimizer = optim.relative(optim.dlrt(optax.adam(0.01)), outputs={"dense": 5})
    updates, _ = optimizer.update(params, optimizer.init(params), params, basis_gradients=False)
    assert_close(updates["small"].S / 0.05, updates["large"].S / 10, 1e-5)
    assert updates["large"].S.any()


def test_mistakes_are_refused():
    params = {"w": jnp.ones((2, 2)), "b": jnp.ones(2)}
    optimizer = optim.relative(optax.sgd(0.1), outputs={"w": 2})
    with pytest.raises(ValueError, match="No kernel is factorised"):
        optim.relative(optax.sgd(0.1)).init(params)
    with pytest.raises(ValueError, match="relative goes around dlrt"):
        optim.dlrt(optimizer)
    with pytest.raises(ValueError, match=r"outputs must map paths of kernels, from \['w'\]"):
        optim.relative(optax.sgd(0.1), outputs={"b": 2}).init(params)
    with pytest.raises(ValueError, match="cannot convert value_fn"):
        optimizer.update(params, optimizer.init(params), params, value_fn=jnp.sum)
    with pytest.raises(ValueError, match="must come last in a chain"):
        chained = optax.chain(OPTIMIZER, optax.scale(0.5))
        jax.eval_shape(lambda params: chained.update(params, chained.init(params), params), START)

"""Stacks whose layers share their arrays, beside the same layers with arrays of their own."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import robustlr
from robustlr import optim, training
from robustlr._tree import named_leaves
from robustlr.weights import apart
from tests.helpers import KEY, assert_close, equations, normal

X, DENSE = normal(5, 20), {"w": normal(3, 20, 20) / 4, "b": normal(3, 20)}


def scanned(params, x):
    return jax.lax.scan(lambda x, p: (jnp.tanh(x @ p["w"] + p["b"]), None), x, params)[0]


def loss(params):
    return jnp.mean(robustlr.factored(scanned)(params, X) ** 2)


def stepper(optimizer):
    def step(params, state):
        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    return step


@pytest.fixture(scope="module")
def params():
    return robustlr.factorize(scanned, DENSE, X, rank=lambda layer: 2 + int(layer.path[-1]))


def test_a_stack_can_be_built_again_from_its_layers(params):
    for kind in (type(params["w"]), robustlr.Stacked):
        assert_close(kind(params["w"].layers).dense(), params["w"].dense())


def test_a_step_has_as_many_operations_at_any_depth():
    def operations(depth):
        optimizer = optim.relative(optim.dlrt(optax.adamw(0.01), beta=0.1, compression=0.5))
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((depth, *x.shape[1:]), x.dtype), DENSE)
        params = jax.eval_shape(lambda: robustlr.initialize(KEY, scanned, shapes, X, rank=3))
        traced = jax.make_jaxpr(stepper(optimizer))(params, jax.eval_shape(optimizer.init, params))
        return len(traced.jaxpr.invars), len(list(equations(traced.jaxpr)))

    assert operations(2) == operations(32)


@pytest.mark.parametrize(
    "optimizer",
    [
        optim.relative(optim.dlrt(optax.sgd(0.1, 0.9), beta=0.01, compression=0.7, coefficient_steps=1)),
        optim.dlrt(optim.gtsono(0.01, mask=lambda cores: jax.tree.map(lambda _: True, cores)), coefficient_steps=1),
        optim.dlrt(optax.contrib.muon(0.01), coefficient_steps=1),
    ],
    ids=["momentum", "gtsono", "muon"],
)
def test_training_and_resizing_equal_those_of_layers_apart(params, optimizer):
    def trained(params):
        step = jax.jit(stepper(optimizer))
        params, state = optim.resize(*step(*step(params, optimizer.init(params))), headroom=1.5)
        return robustlr.densify(params), optim.ranks(state), robustlr.densify(optim.compact(params, state))

    assert_close(together := trained(params), trained(apart(params)), 1e-4)
    assert list(together[1]) == ["w/0", "w/1", "w/2"]


def test_condlr_and_an_average_see_each_layer():
    fixed = robustlr.factorize(scanned, DENSE, X, rank=3, capacity=3)
    optimizer, averager = optim.condlr(0.1), optim.average(0.5)

    @jax.jit
    def averaged(params):
        moved, _ = stepper(optimizer)(params, optimizer.init(params))
        return robustlr.densify(averager.update(moved, averager.update(params, averager.init(params))[1])[0])

    assert_close(averaged(fixed), averaged(apart(fixed)), 1e-4)


def test_a_checkpoint_has_a_path_for_each_layer_and_comes_back_as_it_was_saved(params, tmp_path):
    optimizer = optim.relative(optim.dlrt(optax.adam(0.01)))
    like, separate = (params, optimizer.init(params)), apart(params)
    trees = {
        "joined": optim.resize(*like, headroom=1),
        "apart": optim.resize(separate, optimizer.init(separate), headroom=1),
    }
    training.save(tmp_path / "both", trees)
    assert_close(training.restore(tmp_path / "both", dict.fromkeys(trees, like)), trees, 0)
    assert named_leaves(trees["joined"]).keys() == named_leaves(trees["apart"]).keys()
    assert "0/w/2/U" in named_leaves(trees["joined"])


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        experts = self.param("experts", nn.initializers.normal(0.2), (2, 20, 12))
        routed = jnp.einsum("ebi,eio->ebo", jnp.stack([x, -x]), experts)
        return nn.Dense(20, bias_init=nn.initializers.normal())(jnp.tanh(routed).sum(0)), None


def test_layers_along_the_second_axis_as_in_maxtext(tmp_path):
    model = nn.scan(nn.remat(Block), variable_axes={"params": 1}, split_rngs={"params": True}, length=3)()
    dense = model.init(KEY, X, None)

    def apply(params, x):
        return model.apply(params, x, None)[0]

    whole = robustlr.factorize(apply, dense, X, rank=lambda layer: 12)
    assert whole["params"]["Dense_0"]["kernel"].axis == 1
    assert_close(robustlr.densify(whole), dense)
    assert_close(whole["params"]["experts"].layers[2].layers[1].dense(), dense["params"]["experts"][1, 2])
    assert_close(robustlr.factored(apply)(whole, X), apply(dense, X))

    small = robustlr.compress(KEY, apply, dense, [normal(64, 20)], compression=0.5)
    assert len([layer for layer in robustlr.layers(apply, small, X) if layer.rank]) == 9
    training.export(apply, tmp_path / "out", params=small, inputs=(X,), formats="safetensors")
    for each in (small, training.load_params(tmp_path / "out", dense)):
        assert_close(robustlr.factored(apply)(each, X), apply(robustlr.densify(small), X))


def test_an_nnx_scan_along_the_second_axis():
    class Blocks(nnx.Module):
        def __init__(self):
            create = nnx.vmap(lambda key: nnx.Linear(20, 20, rngs=nnx.Rngs(key)), out_axes=1)
            self.blocks = create(jax.random.split(KEY, 3))

        def __call__(self, x):
            return nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 1), out_axes=nnx.Carry)(x, self.blocks)

    model = robustlr.models.Factored(Blocks(), X, rank=4)
    assert np.linalg.matrix_rank(model.densify().blocks.kernel[:, 1], 1e-4) == 4
    assert_close(nnx.jit(lambda model: model(X))(model), model.densify()(X))

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization

import robustlr
from robustlr.models import Factored
from tests.helpers import KEY, assert_close, mlp, mlp_params, normal

X = normal(16, 4, 4, 3)


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first = nnx.Conv(3, 12, (1, 1), rngs=rngs)
        self.norm = nnx.BatchNorm(12, rngs=rngs)
        self.conv = nnx.Conv(12, 16, (3, 3), rngs=rngs)
        self.head = nnx.Linear(16, 3, rngs=rngs)

    def features(self, x, *, pooled):
        x = self.conv(nnx.relu(self.norm(self.first(x))))
        return x.mean((1, 2)) if pooled else x

    def __call__(self, x):
        return self.head(self.features(x, pooled=True))


def test_methods_and_statistics_follow_the_dense_module_which_is_left_alone():
    original = Net()
    model = Factored(original, X, rank=lambda _: 99, calibration=X)
    assert not original.norm.mean[...].any() and not original.norm.use_running_average
    assert_close(model.features(X, pooled=False), original.features(X, pooled=False))
    assert_close(model.norm.mean[...], original.norm.mean[...])
    assert original.norm.mean[...].all()


def test_an_evaluating_model_may_be_closed_over_by_an_attack():
    model = Factored(Net(), X, rank=3, scratch_key=KEY)
    model.eval()
    result = robustlr.attacks.pgd(
        KEY, lambda _, x: model(x), None, X, model(X).argmax(-1), norm="l2", eps=9, bounds=None
    )
    assert result.robust.mean() < 0.5


def test_training_goes_on_after_a_resize_in_place():
    model = Factored(Net(), X, rank=6)
    optimizer = nnx.Optimizer(model, robustlr.optim.dlrt(optax.adam(0.01), tolerance=0.7), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(X) - 1) ** 2))(model)
        optimizer.update(model, grads)
        return loss

    before = [step(model, optimizer) for _ in range(10)]
    model.resize(optimizer)
    ranks = robustlr.optim.ranks(optimizer.opt_state)["module/conv/kernel"]
    assert model.conv.kernel.get_value().S.shape[2:] == tuple((2 * ranks).tolist()) < (12, 12)
    assert np.min([step(model, optimizer) for _ in range(30)]) < 0.1 * before[0]


class Restless(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
        self.dropout = nnx.Dropout(0.5)
        self.gain = 1.0

    def __call__(self, x, rngs, *, keep):
        x = self.gain * self.dropout(self.linear(x), rngs=rngs)
        if keep:
            self.seen = nnx.Intermediate(x)
        return x

    def shift(self):
        self.linear.bias[...] += 1
        self.gain = 3.0


@pytest.mark.parametrize("transform", [lambda fn: fn, nnx.jit])
def test_what_calls_and_callers_change_is_kept_as_in_the_dense_module(transform):
    dense = Restless()
    model = Factored(dense, X, nnx.Rngs(0), rank=lambda _: 3, where="linear", kwargs={"keep": False})

    def history(module):
        rngs = nnx.Rngs(1)
        outputs = [transform(lambda m, rngs: m(X, rngs, keep=False))(module, rngs) for _ in range(2)]
        module.gain = 2.0
        outputs.append(transform(lambda m, rngs: m(X, rngs, keep=True))(module, rngs))
        transform(lambda m: m.shift())(module)
        return [*outputs, module(X, rngs=rngs, keep=False), module.seen[...]]

    assert_close(history(model), history(dense))
    assert isinstance(model.linear.kernel.get_value(), robustlr.LowRank)
    assert [layer.rank for layer in model.layers(X, nnx.Rngs(0), keep=False)] == [(3, 3)]


def test_flax_serialization_restores_factors_of_another_rank():
    saved, template = (robustlr.factorize(mlp, mlp_params(), normal(1, 6), rank=rank) for rank in (5, 2))
    assert_close(serialization.from_bytes(template, serialization.to_bytes(saved)), saved, 0)


def test_misuse_is_refused():
    with pytest.raises(TypeError, match="module must be an nnx.Module"):
        Factored(jax.nn.relu, X, rank=2)
    with pytest.raises(ValueError, match="not both"):
        Factored(Net(), X, rank=2, scratch_key=KEY, calibration=X)
    with pytest.raises(TypeError, match="not a submodule"):
        Factored(Net(), X, rank=2).conv(normal(1, 4, 4, 12))

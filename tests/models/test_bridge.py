import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import robustlr
from robustlr.models import Factored
from tests.helpers import KEY, assert_close, normal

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
    model = Factored(Net(), X, rank=3, key=KEY)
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


def test_misuse_is_refused():
    with pytest.raises(TypeError, match="module must be an nnx.Module"):
        Factored(jax.nn.relu, X, rank=2)
    with pytest.raises(ValueError, match="not both"):
        Factored(Net(), X, rank=2, key=KEY, calibration=X)

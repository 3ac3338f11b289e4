import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

from robustlr._checks import draws_noise
from robustlr.models._network import from_module
from tests.helpers import KEY, normal

X = normal(8, 4)


class NoisyLinen(nn.Module):
    @nn.compact
    def __call__(self, x, is_training=False):
        x = nn.Dropout(0.5, deterministic=not is_training, rng_collection="noise")(x)
        self.sow("losses", "size", x.sum())
        return nn.Dense(2)(nn.BatchNorm(not is_training)(x))


class NoisyNNX(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.norm, self.head = nnx.BatchNorm(4, rngs=rngs), nnx.Linear(4, 2, rngs=rngs)

    def __call__(self, x, use_running_average=True):
        self.size = nnx.Intermediate(x.sum())
        return self.head(self.norm(x, use_running_average=use_running_average))


@pytest.mark.parametrize("make", [NoisyLinen, NoisyNNX])
def test_mode_flags_are_set_and_sown_values_do_not_pile_up(make):
    network = from_module(KEY, make(), (4,), 2)
    _, state = network.train(network.params, network.state, X, KEY)
    assert jax.tree.structure(state) == jax.tree.structure(network.state)
    assert not np.allclose(*(network.infer(network.params, s, X) for s in (state, network.state)))


def test_statistics_held_still_by_an_unknown_flag_are_refused():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, learning=False):
            return nn.Dense(2)(nn.BatchNorm(not learning)(x))

    with pytest.raises(ValueError, match="statistics do not move.*'learning'"):
        from_module(KEY, Net(), (4,), 2)


class DroppingLinen(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.MultiHeadDotProductAttention(1, dropout_rate=0.5)(x[..., None], deterministic=not train)[..., 0]
        return nn.Dense(2)(nn.Dropout(0.5)(nn.BatchNorm(not train)(x), deterministic=not train))


class DroppingNNX(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.attention = nnx.MultiHeadAttention(1, 1, dropout_rate=0.5, decode=False, keep_rngs=True, rngs=rngs)
        self.norm, self.drop, self.head = (
            nnx.BatchNorm(4, rngs=rngs),
            nnx.Dropout(0.5, rngs=rngs),
            nnx.Linear(4, 2, rngs=rngs),
        )

    def __call__(self, x, train):
        return self.head(self.drop(self.norm(self.attention(x[..., None])[..., 0]), deterministic=not train))


class JittedLinen(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.jit(DroppingLinen, static_argnums=2)()(x, train)


@pytest.mark.parametrize("make", [DroppingLinen, DroppingNNX, JittedLinen])
def test_the_steady_mode_has_batch_statistics_and_no_dropout(make):
    network = from_module(KEY, make(), (4,), 2)
    arguments = network.params, network.state, X
    assert [draws_noise(fn, *arguments, KEY) for fn in (network.steady, network.train)] == [False, True]
    assert not np.allclose(jax.jit(network.steady)(*arguments, KEY)[0], jax.jit(network.infer)(*arguments))

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn

import robustlr
from tests.helpers import KEY, convnet, convnet_params, normal

IMAGE = normal(1, 6, 6, 2)


def test_counts_match_the_closed_forms_at_the_active_rank():
    params = robustlr.factorize(convnet, convnet_params(), IMAGE, rank=lambda layer: (3, 4) if layer.window else 5)
    first, conv, hidden, last = robustlr.layers(robustlr.factored(convnet), params, IMAGE)
    assert (first.reason, last.reason) == ("it is the first layer", "it is the last layer")
    assert (first.parameters, first.multiply_adds) == (216, 36 * 216)
    assert (conv.rank, conv.parameters, conv.dense_parameters) == ((3, 4), 12 * 3 + 9 * 3 * 4 + 4 * 16, 9 * 12 * 16)
    assert (conv.multiply_adds, conv.dense_multiply_adds) == (36 * 12 * 3 + 9 * (9 * 3 * 4 + 4 * 16), 9 * 9 * 12 * 16)
    assert hidden.parameters == hidden.multiply_adds == 5 * (16 + 20) + 25


@pytest.mark.cpu
def test_multiply_adds_agree_with_xla():
    def model(p, x):
        return x @ p["a"] @ p["b"] @ p["c"]

    x, dense = normal(7, 30), {"a": normal(30, 40), "b": normal(40, 50), "c": normal(50, 9)}
    params = robustlr.factorize(model, dense, x, rank=4, capacity=4)
    flops = jax.jit(robustlr.factored(model)).lower(params, x).cost_analysis()["flops"]
    assert 2 * sum(layer.multiply_adds for layer in robustlr.layers(model, params, x)) == flops


class Awkward(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(50, 32, name="embed")(tokens) + self.param("positions", nn.initializers.zeros, (5, 32))
        self.param("spare", nn.initializers.zeros, (9, 9))
        x = nn.Conv(32, (3,), feature_group_count=4, name="grouped")(x)
        x = x @ jnp.tanh(self.param("squashed", nn.initializers.ones, (32, 32)))
        stack = self.param("stack", nn.initializers.normal(), (3 * 32, 32)).reshape(3, 32, 32)
        x, _ = jax.lax.scan(lambda x, kernel: (x @ kernel, None), x, stack)
        return nn.Dense(2, name="head")(nn.Dense(4, name="narrow")(nn.Dense(32, name="plain")(x)))


def test_every_kernel_that_stays_dense_is_listed_with_its_reason():
    model, tokens = Awkward(), jnp.arange(5)[None]
    dense = model.init(KEY, tokens)
    params = robustlr.factorize(model.apply, dense, tokens, rank=4)
    listed = robustlr.layers(model.apply, params, tokens)
    assert (listed[-1].kind, listed[-1].multiply_adds) == ("other", 4 * 5 * 32 * 32)  # `squashed` and `stack`.
    assert {layer.path.split("/")[1]: layer.reason for layer in listed[:-1]} == {
        "embed": "it is an embedding table",
        "grouped": "it is a grouped convolution",
        "squashed": "`tanh` needs it as a dense array",
        "stack": "a scan carries it, or slices it after it was rearranged",
        "plain": None,
        "narrow": "it would not get smaller at rank 4",
        "head": "it is the last layer",
        "spare": "the model does not use it",
    }
    assert listed == robustlr.layers(model.apply, jax.eval_shape(lambda: dense), tokens, rank=4)
    assert str(listed).splitlines()[5].split() == ["params/plain/kernel", "32x32", "4x4", "272", "1,360"]
    assert jnp.allclose(
        robustlr.factored(model.apply)(params, tokens), model.apply(robustlr.densify(params), tokens), atol=1e-4
    )

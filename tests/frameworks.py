"""What a model of another library must do once the manual's loop has made it small."""

import jax

import robustlr
from tests.helpers import assert_close


def assert_small_and_accurate(example):
    apply, dense, small, x, y = (example[name] for name in ("apply", "params", "small", "x", "y"))
    size = lambda params: sum(leaf.size for leaf in jax.tree.leaves(params))
    logits = jax.jit(robustlr.factored(apply))(small, x)
    first, middle, last = robustlr.layers(apply, small, x[:1])

    assert first.rank is None and last.rank is None and max(middle.rank) <= 12
    assert size(dense) - size(small) == middle.dense_parameters - middle.parameters > 0
    assert (logits.argmax(-1) == y).mean() > 0.9
    assert_close(logits, jax.jit(apply)(robustlr.densify(small), x))

"""The loops in docs/adopting.md: a dense one, and the same with the diff's few lines changed."""

import re

import jax
import numpy as np
import pytest
from flax import nnx

import robustlr
from robustlr import training
from robustlr.weights._lowrank import factors_in
from tests.helpers import ROOT, assert_close

DIFFS = dict(
    zip(("nnx", "linen"), re.findall(r"```diff\n(.*?)```", (ROOT / "docs/adopting.md").read_text(), re.S), strict=True)
)


def execute(diff, side):
    namespace = {"__name__": __name__}
    exec("\n".join(line[1:] for line in diff.splitlines() if line[:1] in (" ", side)), namespace)
    return namespace


@pytest.mark.parametrize("name", DIFFS)
def test_at_most_five_lines_change_and_the_dense_loop_runs(name):
    assert 0 < sum(line.startswith("+") for line in DIFFS[name].splitlines()) <= 5
    assert execute(DIFFS[name], "-")["accuracy"] > 0.9


def test_nnx(tmp_path):
    loop = execute(DIFFS["nnx"], "+")
    model, x = loop["model"], loop["x"][:16]
    assert loop["accuracy"] > 0.9
    assert np.abs(model.norm.mean[...]).min() > 0
    assert model.dropout.rngs.count[...] == loop["optimizer"].step[...] == 300
    assert [layer.rank for layer in model.layers(x)] == [None, model.hidden.kernel.get_value().S.shape, None]
    assert_close(model(x), model.densify()(x))

    training.save(tmp_path / "model", nnx.state(model))
    fresh = robustlr.models.Factored(loop["Net"](nnx.Rngs(1)), x, rank=2)
    nnx.update(fresh, training.restore(tmp_path / "model", nnx.state(fresh)))
    fresh.eval()
    np.testing.assert_array_equal(fresh(x), model(x))

    model.train()
    call = nnx.jit(lambda model: model(x))
    assert not np.allclose(call(model), call(model))  # Each call draws another mask.


def test_linen(tmp_path):
    loop = execute(DIFFS["linen"], "+")
    variables, x = {"params": loop["params"], "batch_stats": loop["stats"]}, loop["x"][:16]
    assert loop["accuracy"] > 0.9
    assert np.abs(loop["stats"]["BatchNorm_0"]["mean"]).min() > 0
    (weight,) = factors_in(loop["params"]).values()
    assert len(weight.S) <= 16

    def masked(step):
        return loop["apply"](variables, x, True, rngs={"dropout": jax.random.key(step)}, mutable="batch_stats")[0]

    assert not np.allclose(masked(0), masked(1))
    training.save(tmp_path / "model", variables)
    restored = training.restore(tmp_path / "model", jax.eval_shape(lambda: variables))
    np.testing.assert_array_equal(loop["apply"](restored, x, False), loop["apply"](variables, x, False))

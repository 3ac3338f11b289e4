"""The scale at which a checkpoint stores its kernels makes no difference to `train`."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

from robustlr import data, training
from robustlr._tree import named_leaves, replace_leaves
from robustlr.models import _vit
from robustlr.training._defaults import A_TENTH, with_defaults
from robustlr.training._planning import make_plan
from tests.helpers import KEY, assert_close
from tests.models.test_pretrained import checkpoint, vit_shapes

DIGITS = data.load("digits")
MODEL = "tests.training.test_kernel_scale:normalised"


def normalised(key, input_shape, num_classes):
    rngs, layers = nnx.Rngs(key), []
    for n_in, n_out in ((64, 24), (24, 24)):
        layers += (
            nnx.Linear(n_in, n_out, use_bias=False, rngs=rngs),
            nnx.BatchNorm(n_out, epsilon=1e-12, momentum=0.5, rngs=rngs),
        )
        layers.append(nnx.tanh)
    return nnx.Sequential(lambda x: x.reshape(len(x), -1), *layers, nnx.Linear(24, num_classes, rngs=rngs))


def rescaled(plan, first, second):
    """The same function, as the running variances match."""
    params, state = named_leaves(plan.network.params), named_leaves(plan.network.state)
    kernels = {f"layers/{n}/kernel": factor for n, factor in ((1, first), (4, second))}
    variances = {f"layers/{n}/var": factor**2 for n, factor in ((2, first), (5, second))}
    network = dataclasses.replace(
        plan.network,
        params=replace_leaves(plan.network.params, {path: params[path] * f for path, f in kernels.items()}),
        state=replace_leaves(plan.network.state, {path: state[path] * f for path, f in variances.items()}),
    )
    return dataclasses.replace(plan, network=network)


@pytest.fixture(
    scope="module", params=[{"rank": 6, "beta": 0.02, "learning_rate": 0.02}, {"method": "dense", "optimizer": "sgd"}]
)
def logits_after_training(request):
    plan = make_plan(training.Config(model=MODEL, epochs=1, kernel_scale=1, **request.param))
    step, infer = plan.step(), jax.jit(plan.rewritten(plan.network.infer))

    def logits(first, second):
        state = rescaled(plan, first, second).first_state()
        for index in range(12):
            batch = DIGITS.train.take(slice(32 * index, 32 * index + 32))
            state = step(state, KEY, index, batch.x, batch.y, True)
        return infer(state.params, state.model_state, DIGITS.test.inputs())

    return logits, logits(1.0, 1.0)


@settings(max_examples=2)
@given(st.floats(0.05, 10), st.floats(0.05, 10))
def test_rescaled_kernels_train_to_the_same_function(logits_after_training, first, second):
    logits, plain = logits_after_training
    assert np.mean(plain.argmax(1) == DIGITS.test.y) > 0.3
    assert_close(logits(first, second), plain, 0.01)


@pytest.mark.parametrize(
    ("options", "scale"),
    [
        ({}, 0),
        ({"model": MODEL}, 0),
        ({"model": MODEL, "start": "svd"}, 3),
        ({"model": MODEL, "start": "scratch"}, 0),
        ({"model": MODEL, "start": "svd", "epsilon": 6}, 0),
        ({"model": MODEL, "preset": "paper"}, 0),
        ({"model": MODEL, "method": "cayley", "optimizer": "sgd"}, 0),
    ],
)
def test_only_given_weights_are_rescaled_and_the_paper_keeps_its_own_units(options, scale):
    assert make_plan(training.Config(rank=None if "method" in options else 6, **options)).config.kernel_scale == scale


def test_a_rule_in_absolute_units_refuses_a_scale():
    with pytest.raises(ValueError, match="--kernel-scale has no meaning with --optimizer snopt"):
        training.Config(optimizer="snopt", kernel_scale=1)


@pytest.mark.filterwarnings("ignore:.*starts anew")
def test_a_pretrained_image_model_loses_the_usual_share_but_no_more_than_the_usual_rank_takes(tmp_path, monkeypatch):
    x = np.random.default_rng(0).integers(0, 256, (60, 64, 64, 3), np.uint8)
    np.savez(tmp_path / "set.npz", x=x, y=np.arange(60) % 2)

    def chosen(width, **options):
        monkeypatch.setitem(_vit._LETTERS, "l", (width, 3, 2, 4 * width))
        if not (folder := tmp_path / str(width)).exists():
            folder.mkdir()
            checkpoint(folder, "vit_large_patch32_224", vit_shapes(width, 3, 4 * width))
        return make_plan(training.Config(model=folder, data=tmp_path / "set.npz", **options))

    narrow, usual = chosen(128), chosen(128, rank=32)
    removed = 1 - usual.parameters(usual.layers()) / usual.dense_parameters
    assert usual.config.compression is None and removed - 0.01 < narrow.config.compression <= removed < 0.9
    assert (narrow.config.kernel_scale, chosen(128, method="dense").config.kernel_scale) == (3, 4)
    monkeypatch.setitem(A_TENTH, "compression", 0.2)
    assert chosen(128).config.compression == 0.2
    options = {"data": tmp_path / "set.npz", "epochs": 1, "attack_examples": 0}
    training.train(training.Config(model=tmp_path / "128", method="dense", **options), tmp_path / "run", progress=False)
    assert make_plan(training.Config(warm_start=tmp_path / "run", **options)).config.compression == 0.2


@pytest.mark.parametrize(
    ("before", "method", "after"), [(4.0, "robust-dlrt", 3), (3.0, "dense", 4), (5.0, "dlrt", 5), (0.0, "dlrt", 0)]
)
def test_a_warm_start_keeps_its_scale_unless_that_is_the_other_method_s_default(before, method, after):
    config = with_defaults(training.Config(method=method), DIGITS, pretrained=True, inherited={"kernel_scale": before})
    paper = with_defaults(training.Config(preset="paper"), DIGITS, pretrained=True, inherited={"kernel_scale": before})
    assert (config.kernel_scale, paper.kernel_scale) == (after, 0)


@pytest.mark.parametrize(("pretrained", "rate"), [(True, 1e-3), (False, 3e-3)])
def test_given_bases_that_adam_steps_get_a_lower_rate(pretrained, rate):
    assert with_defaults(training.Config(method="simultaneous"), DIGITS, pretrained=pretrained).learning_rate == rate

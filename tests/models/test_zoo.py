import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import linen, nnx

import robustlr
from robustlr.models import create
from robustlr.models._pooling import adaptive_average_pool, max_pool, overlapping_max_pool
from tests.helpers import KEY, assert_close, normal


def outline(name, shape, classes):
    graphdef, params, rest = nnx.split(nnx.eval_shape(lambda: create(KEY, name, shape, classes)), nnx.Param, ...)
    apply_fn = lambda params, rest, x: nnx.merge(graphdef, params, rest, copy=True)(x)
    return apply_fn, params, rest, jax.ShapeDtypeStruct((1, *shape), "float32")


@pytest.mark.parametrize(
    ("name", "parameters", "billions_of_multiply_adds"),
    [  # torchvision's published figures.
        ("vgg11-large", 132_863_336, 7.61),
        ("vgg16-large", 138_357_544, 15.47),
        ("resnet18", 11_689_512, 1.81),
        ("resnet50", 25_557_032, 4.09),
    ],
)
def test_imagenet_models_have_their_published_sizes(name, parameters, billions_of_multiply_adds):
    model = outline(name, (224, 224, 3), 1000)
    assert sum(leaf.size for leaf in jax.tree.leaves(model[1])) == parameters
    assert round(sum(layer.multiply_adds for layer in robustlr.layers(*model)) / 1e9, 2) == billions_of_multiply_adds


@pytest.mark.parametrize(
    ("name", "parameters"), [("preact-resnet18", 11_172_170), ("wrn-28-10", 36_479_194), ("wrn-34-10", 46_160_474)]
)
def test_the_networks_of_adversarial_training_have_their_published_sizes(name, parameters):
    assert sum(leaf.size for leaf in jax.tree.leaves(outline(name, (32, 32, 3), 10)[1])) == parameters


@pytest.mark.parametrize(
    ("name", "features"), [("preact-resnet18", 128), ("wrn-10-2", 32), ("convnet", 25), ("cnn", 64)]
)
def test_the_width_multiplies_the_channels(name, features):
    model = nnx.eval_shape(lambda: create(KEY, name, (9, 13, 1), 5, width=0.25))
    assert model.head.kernel.shape == (features, 5)
    assert nnx.eval_shape(lambda model: model(jnp.zeros((2, 9, 13, 1))), model).shape == (2, 5)


@pytest.mark.parametrize(
    ("name", "width", "message"),
    [("wrn-27-10", None, "depth must be"), ("convnet", 0, "above 0"), ("resnet18", 2, "Only")],
)
def test_impossible_sizes_are_refused(name, width, message):
    with pytest.raises(ValueError, match=message):
        create(KEY, name, (32, 32, 3), 10, width=width)


def test_the_paper_s_vgg16_at_rank_150_has_the_derived_size():
    layers = robustlr.layers(*outline("vgg16-large", (224, 224, 3), 21), rank=150)
    assert sum(layer.dense_parameters for layer in layers) == 134_334_144
    assert sum(layer.parameters for layer in layers) == 8_437_916


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("mlp", (7,)),
        ("cnn", (9, 13, 1)),
        ("smooth-cnn", (9, 13, 1)),
        ("vgg11", (32, 45, 3)),
        ("vgg16", (32, 32, 3)),
        ("resnet50", (9, 9, 4)),
    ],
)
def test_every_model_runs_on_factors_at_odd_sizes(name, shape):
    apply_fn, params, rest, x = outline(name, shape, 5)

    def logits(rest, x):
        return robustlr.factored(apply_fn)(robustlr.initialize(KEY, apply_fn, params, rest, x, rank=4), rest, x)

    assert jax.eval_shape(logits, rest, x).shape == (1, 5)


@pytest.mark.parametrize(("height", "width"), [(2, 3), (7, 6)])
def test_pools_and_their_gradients_match_flax_s(height, width):
    x = normal(2, height, width, 3)
    pairs = [
        (max_pool, lambda x: linen.max_pool(x, (2, 2), (2, 2))),
        (overlapping_max_pool, lambda x: linen.max_pool(x, (3, 3), (2, 2), [(1, 1)] * 2)),
    ]
    for pair in pairs:
        assert_close(*(jax.jit(jax.value_and_grad(lambda x, pool=pool: jnp.sin(pool(x)).sum()))(x) for pool in pair))


@pytest.mark.parametrize("pool", [max_pool, overlapping_max_pool])
def test_a_tie_passes_the_gradient_once(pool):
    assert jax.grad(lambda x: pool(x).sum())(jnp.ones((1, 4, 4, 1))).sum() == 4


def test_adaptive_pooling_averages_overlapping_windows():
    pooled = adaptive_average_pool(jnp.arange(3.0).reshape(1, 3, 1, 1), 2)
    assert_close(pooled[0, :, :, 0], np.array([[0.5, 0.5], [1.5, 1.5]]))


def test_inputs_are_normalised_inside_the_model():
    x = normal(3, 4)
    assert_close(
        create(KEY, "mlp", (4,), 2, mean=np.arange(4), std=2)(2 * x + np.arange(4)), create(KEY, "mlp", (4,), 2)(x)
    )


def test_bad_names_and_shapes_are_refused():
    with pytest.raises(ValueError, match="got 'resnet19'. Did you mean resnet18"):
        create(KEY, "resnet19", (8, 8, 3), 2)
    with pytest.raises(ValueError, match=r"at least 32 x 32 pixels, got examples of shape \(8, 8, 1\)"):
        create(KEY, "vgg11", (8, 8, 1), 2)


def test_bad_checkpoint_folders_are_refused(tmp_path):
    def refused(message):
        with pytest.raises(ValueError, match=message):
            create(KEY, str(tmp_path), (8, 8, 3), 2)

    refused("no config.json")
    (tmp_path / "config.json").write_text("{")
    refused("config.json.*damaged")
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    refused("architecture 'bert'")
    config = {"architecture": "resnet18", "pretrained_cfg": {"mean": [0] * 3, "std": [1] * 3}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").write_bytes(b"junk")
    refused("weights.*damaged")
    safetensors.numpy.save_file({"other": np.ones(1)}, tmp_path / "model.safetensors")
    refused("needs the tensor bn1.bias.*missing")


def test_a_run_folder_named_like_a_wide_resnet_does_not_hide_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "wrn-10-1").mkdir()
    assert len(nnx.eval_shape(lambda: create(KEY, "wrn-10-1", (8, 8, 3), 2)).blocks) == 3


def test_snopt_s_image_network_has_its_published_size():
    assert sum(leaf.size for leaf in jax.tree.leaves(outline("ode-cnn", (32, 32, 3), 10)[1])) == 208_458

"""Checkpoints in the layouts that timm writes, with random weights, beside a forward pass read straight off them."""

import json

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from scipy.special import erf, softmax

import robustlr
from robustlr.models import _image_config, _pretrained, _vit, create, find_checkpoint, image_classes
from robustlr.models._network import build
from tests.helpers import KEY, assert_close, normal


def checkpoint(folder, architecture, shapes, **settings):
    rng = np.random.default_rng(0)
    tensors = {}
    for name, shape in shapes.items():
        if name.endswith(("token", "embed")):
            tensors[name] = rng.standard_normal(shape, np.float32)
        else:
            weight = rng.random(shape, np.float32) - np.float32(0.5)
            tensors[f"{name}.weight"] = weight * np.float32((24 / np.prod(shape[1:])) ** 0.5)
            tensors[f"{name}.bias"] = rng.random(shape[0], np.float32) / 10
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    config = {"architecture": architecture, "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.25] * 3}}
    (folder / "config.json").write_text(json.dumps(config | settings))
    return tensors


def vit_shapes(width, depth, hidden):
    block = {"norm1": (width,), "attn.qkv": (3 * width, width), "attn.proj": (width, width), "norm2": (width,)}
    block |= {"mlp.fc1": (hidden, width), "mlp.fc2": (width, hidden)}
    shapes = {"cls_token": (1, 1, width), "pos_embed": (1, 5, width), "patch_embed.proj": (width, 3, 32, 32)}
    shapes |= {f"blocks.{index}.{name}": shape for index in range(depth) for name, shape in block.items()}
    return shapes | {"norm": (width,), "head": (7, width)}


def linear(tensors, name, x):
    weight = tensors[f"{name}.weight"]
    return x @ weight.reshape(len(weight), -1).T + tensors[f"{name}.bias"]


def logits(model, x):
    model.eval()
    graphdef, state = nnx.split(model)
    return jax.jit(robustlr.factored(lambda state, x: nnx.merge(graphdef, state)(x)))(state, x)


@pytest.mark.slow
def test_vit_l32_has_its_published_size():
    shapes = nnx.eval_shape(lambda: create(KEY, "vit-l32", (224, 224, 3), 1000))
    assert sum(leaf.size for leaf in jax.tree.leaves(nnx.state(shapes, nnx.Param))) == 306_535_400


def test_a_vit_of_timm_s_layout_loads_at_any_size(tmp_path, monkeypatch):
    monkeypatch.setitem(_vit._LETTERS, "l", (8, 2, 2, 12))
    tensors, x = checkpoint(tmp_path, "vit_large_patch32_224", vit_shapes(8, 2, 12)), np.asarray(normal(1, 64, 64, 3))

    def norm(name, h):
        h = (h - h.mean(-1, keepdims=True)) / np.sqrt(h.var(-1, keepdims=True) + 1e-6)
        return h * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    patches = (4 * x[0] - 2).reshape(2, 32, 2, 32, 3).transpose(0, 2, 4, 1, 3).reshape(4, -1)
    h = np.vstack([tensors["cls_token"][0], linear(tensors, "patch_embed.proj", patches)]) + tensors["pos_embed"][0]
    for block in ("blocks.0", "blocks.1"):
        q, k, v = (
            linear(tensors, f"{block}.attn.qkv", norm(f"{block}.norm1", h)).reshape(5, 3, 2, 4).transpose(1, 2, 0, 3)
        )
        h = h + linear(tensors, f"{block}.attn.proj", np.hstack(softmax(q @ k.mT / 2, -1) @ v))
        up = linear(tensors, f"{block}.mlp.fc1", norm(f"{block}.norm2", h))
        h = h + linear(tensors, f"{block}.mlp.fc2", up * (1 + erf(up / 2**0.5)) / 2)
    assert_close(logits(create(KEY, str(tmp_path), x.shape[1:], 7), x), linear(tensors, "head", norm("norm", h[:1])))

    with pytest.warns(UserWarning, match="starts anew"):
        assert logits(create(KEY, str(tmp_path), (32, 96, 1), 3), normal(2, 32, 96, 1)).shape == (2, 3)
    with pytest.raises(ValueError, match="multiples of 32, got 40 x 64"):
        create(KEY, str(tmp_path), (40, 64, 3), 3)
    checkpoint(tmp_path, "vit_large_patch32_224", vit_shapes(8, 2, 12) | {"norm_pre": (8,)})
    with pytest.raises(ValueError, match="no plain ViT: it also has norm_pre"):
        create(KEY, str(tmp_path), (64, 64, 3), 7)


def test_a_vit_of_transformers_keeps_its_preprocessing_and_names_an_unknown_activation(tmp_path):
    config = {"model_type": "vit"} | dict.fromkeys(_image_config.VIT_SIZES, 2)
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"do_normalize": False, "image_std": [0.5] * 3}))
    assert _pretrained.find_checkpoint(str(tmp_path)).std == (1, 1, 1)
    (tmp_path / "config.json").write_text(json.dumps(config | {"hidden_act": "gelu_new"}))
    with pytest.raises(ValueError, match="hidden_act = 'gelu_new'"):
        _pretrained.find_checkpoint(str(tmp_path))


@pytest.mark.parametrize(
    ("processor", "white"), [({"do_rescale": False}, 255), ({"rescale_factor": 1 / 127.5}, 2), ({}, 1)]
)
def test_a_processor_s_scale_is_part_of_the_normalisation(tmp_path, processor, white):
    config = {"model_type": "vit"} | dict.fromkeys(_image_config.VIT_SIZES, 2)
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor | {"image_mean": 0.25}))
    found = _pretrained.find_checkpoint(str(tmp_path))
    assert (1 - np.array(found.mean)) / found.std == pytest.approx([(white - 0.25) / 0.5] * 3)


@pytest.mark.parametrize("settings", [{"model_args": {"act_layer": "silu"}}, {"global_pool": "max"}, {"new": 1}])
def test_another_network_under_timm_s_name_is_refused_but_for_a_stored_run(tmp_path, settings):
    checkpoint(tmp_path, "resnet18", {}, **settings)
    with pytest.raises(ValueError, match=f"{min(settings)}.* not supported"):
        create(KEY, str(tmp_path), (32, 32, 3), 2)
    assert _pretrained.find_checkpoint(str(tmp_path), reading=1).architecture == "resnet18"


def test_a_fine_tuned_classifier_follows_its_names(tmp_path, monkeypatch):
    monkeypatch.setitem(_vit._LETTERS, "l", (8, 1, 2, 12))
    tensors = checkpoint(tmp_path, "vit_large_patch32_224", vit_shapes(8, 1, 12), label_names=list("gfedcba"))
    for classes, reading, rows in [("abcdefg", 2, [6, 5, 4, 3, 2, 1, 0]), ("Bg", 2, [5, 0]), ("abcdefg", 1, range(7))]:
        head = build(KEY, str(tmp_path), (64, 64, 3), len(classes), classes=list(classes), reading=reading).params[
            "head"
        ]
        assert np.array_equal(head["kernel"][...].T, tensors["head.weight"][rows])
        assert np.array_equal(head["bias"][...], tensors["head.bias"][rows])


def test_a_network_of_no_classes_gives_what_its_classifier_would_see(tmp_path, monkeypatch):
    monkeypatch.setitem(_vit._LETTERS, "l", (8, 1, 2, 12))
    tensors, x = checkpoint(tmp_path, "vit_large_patch32_224", vit_shapes(8, 1, 12)), normal(2, 64, 64, 3)
    assert image_classes(find_checkpoint(str(tmp_path))) == tuple("0123456")
    bare, rebuilt = (build(KEY, name, x.shape[1:], 0) for name in (str(tmp_path), "vit-l32"))
    features = np.asarray(jax.jit(rebuilt.infer)(bare.params, bare.state, x))
    assert_close(linear(tensors, "head", features), logits(create(KEY, str(tmp_path), x.shape[1:], 7), x))
    with pytest.raises(ValueError, match="mlp needs at least one class"):
        build(KEY, "mlp", (3,), 0)


@pytest.mark.parametrize(
    ("config", "name", "unsupported"),
    [
        ({"hidden_sizes": [256, 512, 1024, 2048], "depths": [3, 4, 6, 3]}, "resnet50", "downsample_in_bottleneck"),
        ({"hidden_sizes": [8, 4], "depths": [1, 2], "layer_type": "basic"}, "resnet-basic-64-8x1-4x2", "new"),
        ({"hidden_size": 384, "num_hidden_layers": 12, "num_attention_heads": 6}, "dinov2-s14", "use_swiglu_ffn"),
    ],
)
def test_a_model_of_transformers_has_a_name_and_a_size(tmp_path, config, name, unsupported):
    config = config | {"model_type": name[:6]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    processor = {"size": {"shortest_edge": 64}, "crop_size": {"height": 56, "width": 28}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    found = find_checkpoint(str(tmp_path))
    assert (found.architecture, found.size) == (name, (56, 28))
    (tmp_path / "config.json").write_text(json.dumps(config | {unsupported: True}))
    with pytest.raises(ValueError, match=f"{unsupported} = True"):
        find_checkpoint(str(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "plan"),
    [("vgg11", "1 M 2 M 4 4 M 8 8 M 8 8 M"), ("vgg16", "1 1 M 2 2 M 4 4 4 M 8 8 8 M 8 8 8 M")],
)
def test_a_vgg_of_timm_s_layout_matches_pytorch(tmp_path, name, plan):
    import torch
    from torch import nn

    layers, channels = [], 3
    for step in plan.split():
        layers += (
            [nn.MaxPool2d(2)] if step == "M" else [nn.Conv2d(channels, channels := 64 * int(step), 3, 1, 1), nn.ReLU()]
        )
    features = nn.Sequential(*layers)
    shapes = {f"features.{n}": tuple(layer.weight.shape) for n, layer in enumerate(layers) if hasattr(layer, "weight")}
    shapes |= {"pre_logits.fc1": (4096, 512, 7, 7), "pre_logits.fc2": (4096, 4096, 1, 1), "head.fc": (5, 4096)}
    tensors, x = checkpoint(tmp_path, name, shapes), np.array(normal(1, 64, 96, 3))
    features.load_state_dict({key: torch.from_numpy(tensors[f"features.{key}"]) for key in features.state_dict()})
    h = nn.AdaptiveAvgPool2d(7)(features(torch.from_numpy(4 * x - 2).permute(0, 3, 1, 2))).detach().flatten(1).numpy()
    for layer in ("pre_logits.fc1", "pre_logits.fc2"):
        h = np.maximum(linear(tensors, layer, h), 0)
    assert_close(logits(create(KEY, str(tmp_path), x.shape[1:], 5), x), linear(tensors, "head.fc", h))


@pytest.mark.slow
def test_the_real_vit_matches_transformers():
    import torch
    import transformers

    name, x = "google/vit-base-patch16-224", np.random.default_rng(0).random((1, 224, 224, 3), np.float32)
    with torch.no_grad():
        peer = transformers.ViTForImageClassification.from_pretrained(name)
        expected = peer(torch.from_numpy(2 * x - 1).permute(0, 3, 1, 2)).logits.numpy()
    assert_close(logits(create(KEY, name, x.shape[1:], 1000), x), expected)

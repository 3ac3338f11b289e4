"""Checks against PyTorch, tensorly and timm's real checkpoints."""

import json
import sys

import jax
import numpy as np
import pytest
from flax import nnx

import robustlr
from robustlr.models import create
from robustlr.models._pooling import adaptive_average_pool
from tests.helpers import KEY, ROOT, assert_close, convolve, everything, normal, run

pytestmark = pytest.mark.slow


def torch_resnet(weights, x):
    """ResNet in inference mode, read straight off a checkpoint's tensor names."""
    import torch
    from torch.nn import functional as f

    def normed(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        statistics = (weights[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        return f.batch_norm(f.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2), *statistics)

    x = torch.from_numpy((x - np.float32([0.485, 0.456, 0.406])) / np.float32([0.229, 0.224, 0.225]))
    x = f.max_pool2d(normed(x.permute(0, 3, 1, 2), "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in sorted({name[:8] for name in weights if name.startswith("layer")}):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        strides = (1, stride, 1) if f"{block}.conv3.weight" in weights else (stride, 1)
        y = x
        for number, step in enumerate(strides, 1):
            y = normed(y.relu(), f"{block}.conv{number}", f"{block}.bn{number}", step)
        if f"{block}.downsample.0.weight" in weights:
            x = normed(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + y).relu()
    return f.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"]).numpy()


@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"])
def test_pretrained_logits_match_pytorch(name):
    import huggingface_hub
    import safetensors.torch

    x = np.random.default_rng(0).random((2, 70, 58, 3), np.float32)
    model = create(KEY, name, x.shape[1:], 1000)
    model.eval()
    graphdef, state = nnx.split(model)
    ours = jax.jit(robustlr.factored(lambda state, x: nnx.merge(graphdef, state)(x)))(state, x)
    weights = safetensors.torch.load_file(huggingface_hub.hf_hub_download(name, "model.safetensors"))
    assert_close(ours, torch_resnet(weights, x))


@pytest.mark.parametrize("size", [(1, 1), (3, 10), (8, 7)])
def test_adaptive_pooling_matches_pytorch(size):
    import torch

    x = np.array(normal(2, *size, 3))
    expected = torch.nn.functional.adaptive_avg_pool2d(torch.from_numpy(x).permute(0, 3, 1, 2), 7)
    assert_close(adaptive_average_pool(x, 7), expected.permute(0, 2, 3, 1).numpy())


def test_the_tucker_start_matches_tensorly_s_higher_order_svd():
    from tensorly.decomposition import partial_tucker
    from tensorly.tenalg import multi_mode_dot

    kernel = normal(3, 3, 12, 16)
    (_, bases), _ = partial_tucker(np.asarray(kernel, np.float64), [4, 5], modes=[2, 3], n_iter_max=0)
    expected = multi_mode_dot(np.asarray(kernel), [basis @ basis.T for basis in bases], modes=[2, 3])
    weight = robustlr.factorize(
        lambda w, x: convolve(x, w), kernel, normal(1, 4, 4, 12), rank=lambda _: (4, 5), where=everything
    )
    assert_close(weight.dense(), expected)


@pytest.mark.parametrize("name", ["vgg11", "resnet18"])
def test_the_benchmark_s_two_sides_have_the_same_kernels_and_size(name):
    from experiments.speed import peers

    ours = jax.tree.leaves(nnx.state(nnx.eval_shape(lambda: create(KEY, name, (32, 32, 3), 10)), nnx.Param))
    assert sorted(leaf.size for leaf in ours) == sorted(p.numel() for p in peers.MODELS[name]().parameters())


def test_the_pre_activation_network_matches_pytorch_s_in_training_mode():
    from experiments.elle import peers

    ours, theirs, x = (
        create(KEY, "preact-resnet18", (9, 8, 3), 10),
        peers.preact_resnet18(),
        np.array(normal(6, 9, 8, 3)),
    )
    names = "conv1", "conv2", "shortcut"
    layers = [ours.stem, *(getattr(block, n) for block in ours.blocks for n in names if hasattr(block, n)), ours.head]
    with peers.torch.no_grad():
        for layer, weight in zip(layers, (p for p in theirs.parameters() if p.ndim > 1), strict=True):
            kernel = np.array(layer.kernel[...])
            weight.copy_(peers.torch.from_numpy(kernel.transpose(3, 2, 0, 1) if kernel.ndim == 4 else kernel.T))
        theirs[-1].bias.zero_()
        expected = theirs(peers.torch.from_numpy(x).permute(0, 3, 1, 2)).numpy()
    assert_close(nnx.jit(lambda model: model(x))(ours), expected, 1e-3)


def test_the_benchmark_runs_and_resumes(tmp_path, compile_quickly):
    options = ["--scale", "smoke", "--rounds", 1, "--allocators", "retaining", "--data", "digits", "--out", tmp_path]
    cases = ["torch", "tensorly-channels-last", "robust-dlrt", "pgd"]
    command = [sys.executable, "-m", "experiments.speed.steps", *options, "--cases", *cases]
    assert "torch / robust-dlrt" in run(command, cwd=ROOT).stdout
    (results,) = json.loads((tmp_path / "steps.json").read_text())["results"].values()
    assert list(results) == cases and all(r["milliseconds"][0] > 0 and r["peak_bytes"] > 0 for r in results.values())
    assert results["robust-dlrt"]["shares"][0] >= 0 and "shares" not in results["torch"]
    assert "Timing" not in run(command, cwd=ROOT).stdout


def test_the_timing_of_penalties_runs(tmp_path, compile_quickly):
    options = ["--scale", "smoke", "--rounds", 1, "--cases", "elle", "torch-elle", "--out", tmp_path]
    assert "Over PyTorch" in run([sys.executable, "-m", "experiments.elle.step_times", *options], cwd=ROOT).stdout
    (results,) = json.loads((tmp_path / "step-times.json").read_text())["results"].values()
    assert all(result["milliseconds"][0] > 0 for result in results.values())


def test_the_comparison_of_attacks_runs_and_resumes_on_one_network(tmp_path, compile_quickly):
    from experiments.attacks import ours, peers, subjects

    x = np.random.default_rng(0).random((200, 8, 8, 3), np.float32)
    np.savez(tmp_path / "colour.npz", x=x, y=x.mean((1, 2)).argmax(-1))
    options = ["--data", tmp_path / "colour.npz", "--scale", "smoke", "--attacks", "apgd-ce", "pgd", "--out", tmp_path]
    command = [sys.executable, "-m", "experiments.attacks.compare", *options]
    assert "foolbox" in run(command, cwd=ROOT).stdout and "Measuring" not in run(command, cwd=ROOT).stdout
    for result in json.loads((tmp_path / "comparison.json").read_text())["results"].values():
        assert result["ours"]["accuracy"] <= result["peers"]["accuracy"] <= result["clean"]
    weights = dict(np.load(tmp_path / "network.npz"))
    theirs = peers.Network(subjects.COLOUR, weights)(peers.torch.from_numpy(x).permute(0, 3, 1, 2))
    assert_close(theirs.numpy(), ours.network(weights, x))

"""Gives the tensors of image checkpoints the names of our modules. They keep PyTorch's order of axes."""

import math
import re
from collections.abc import Callable, Mapping

import jax
import numpy as np

Tensors = dict[str, np.ndarray]
Grid = tuple[int, int]
Rules = Mapping[str, str | Callable[[re.Match[str]], str]]

_VIT = {
    # transformers
    r"^(vit|dinov2)\.": "",
    r"^embeddings\.patch_embeddings\.projection": "patches",
    r"^embeddings\.cls_token": "token",
    r"^embeddings\.position_embeddings": "positions",
    r"^encoder\.layer": "blocks",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"^layernorm": "norm",
    r"attention\.attention\.": "",
    r"attention\.output\.dense": "out",
    r"intermediate\.dense": "up",
    r"output\.dense": "down",
    r"^classifier": "head",
    r"layer_scale(\d)\.lambda1": r"scale\1",
    # timm
    r"^patch_embed\.proj": "patches",
    r"^cls_token": "token",
    r"^pos_embed": "positions",
    r"attn\.proj": "out",
    r"mlp\.fc1": "up",
    r"mlp\.fc2": "down",
}
_RESNET: Rules = {
    r"^resnet\.": "",
    r"^embedder\.embedder\.": "layer.0.",
    r"\blayer\.(\d)\.convolution": lambda found: f"conv{int(found[1]) + 1}",
    r"\blayer\.(\d)\.normalization": lambda found: f"bn{int(found[1]) + 1}",
    r"^encoder\.stages\.(\d+)\.layers": lambda found: f"layer{int(found[1]) + 1}",
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
    r"^classifier\.1": "fc",
}
_VGG = {r"^pre_logits\.fc1": "hidden.0", r"^pre_logits\.fc2": "hidden.1", r"^head\.fc": "head"}


def vit_tensors(tensors: Tensors, grid: Grid, trained: Grid | None, *, sharp: bool) -> Tensors:
    """`grid` is the rows and columns of patches, to which the positions are resized from the `trained` ones."""
    spare = "pooler.", "embeddings.mask_token"
    named = {name: tensor for name, tensor in _renamed(tensors, _VIT).items() if not name.startswith(spare)}
    for name in [name for name in named if "attn.qkv" in name]:
        parts = zip(("query", "key", "value"), np.array_split(named.pop(name), 3), strict=True)
        named |= {name.replace("attn.qkv", role): part for role, part in parts}
    if "token" in named and "positions" in named:
        named["token"], named["positions"] = (
            named["token"].ravel(),
            _resized(named["positions"][0], grid, trained, sharp).T,
        )
    return named


def resnet_tensors(tensors: Tensors) -> Tensors:
    """Those of timm have our names already."""
    return _renamed(tensors, _RESNET)


def vgg_tensors(tensors: Tensors) -> Tensors:
    """timm numbers all layers of `features`, and keeps the hidden layers as convolutions."""
    places = sorted({int(name.split(".")[1]) for name in tensors if re.match(r"features\.\d+\.", name)})
    rules = _VGG | {rf"^features\.{place}\.weight": f"convs.{index}.weight" for index, place in enumerate(places)}
    rules |= {rf"^features\.{place}\.bias": f"biases.{index}" for index, place in enumerate(places)}
    return {
        name: tensor.reshape(len(tensor), -1) if re.fullmatch(r"hidden\.\d\.weight", name) else tensor
        for name, tensor in _renamed(tensors, rules).items()
    }


def _renamed(tensors: Tensors, rules: Rules) -> Tensors:
    named = {}
    for name, tensor in tensors.items():
        for pattern, replacement in rules.items():
            name = re.sub(pattern, replacement, name)
        named[name] = tensor
    return named


def _resized(positions: np.ndarray, grid: Grid, trained: Grid | None, sharp: bool) -> np.ndarray:
    count = len(positions) - 1
    if trained is None or math.prod(trained) != count:
        trained = (math.isqrt(count), math.isqrt(count))
    if grid == trained or math.prod(trained) != count:
        return positions
    plane = positions[1:].astype(np.float32).reshape(*trained, -1)
    if sharp:
        resized = np.einsum("ih,jw,hwc->ijc", *map(_sharp_cubic, trained, grid), plane, optimize=True)
    else:
        resized = np.asarray(jax.image.resize(plane, (*grid, plane.shape[-1]), "cubic"))
    return np.concatenate([positions[:1].astype(np.float32), resized.reshape(-1, plane.shape[-1])])


def _sharp_cubic(old: int, new: int) -> np.ndarray:
    """The `[new, old]` weights of PyTorch's bicubic resizing: Keys's kernel at a = -3/4, with the edges repeated."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres) + np.arange(-1, 3)
    d = np.abs(taps - centres)
    weights = np.where(d <= 1, (1.25 * d - 2.25) * d**2 + 1, -0.75 * (d - 1) * (d - 2) ** 2)
    return np.einsum("nt,nto->no", weights, np.clip(taps, 0, old - 1)[..., None] == np.arange(old)).astype(np.float32)

"""Gives the tensors of image checkpoints the names of our modules. They keep PyTorch's order of axes."""

import math
import re
from collections.abc import Mapping

import jax
import numpy as np

Tensors = dict[str, np.ndarray]

_VIT = {
    # transformers
    r"^vit\.": "",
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
    # timm
    r"^patch_embed\.proj": "patches",
    r"^cls_token": "token",
    r"^pos_embed": "positions",
    r"attn\.proj": "out",
    r"mlp\.fc1": "up",
    r"mlp\.fc2": "down",
}
_VGG = {r"^pre_logits\.fc1": "hidden.0", r"^pre_logits\.fc2": "hidden.1", r"^head\.fc": "head"}


def vit_tensors(tensors: Tensors, grid: tuple[int, int]) -> Tensors:
    """`grid` is the rows and columns of patches, to which the positions are resized."""
    named = {name: tensor for name, tensor in _renamed(tensors, _VIT).items() if not name.startswith("pooler.")}
    for name in [name for name in named if "attn.qkv" in name]:
        parts = zip(("query", "key", "value"), np.array_split(named.pop(name), 3), strict=True)
        named |= {name.replace("attn.qkv", role): part for role, part in parts}
    if "token" in named and "positions" in named:
        named |= {"token": named["token"].ravel(), "positions": _resized(named["positions"][0], grid).T}
    return named


def vgg_tensors(tensors: Tensors) -> Tensors:
    """timm numbers all layers of `features`, and keeps the hidden layers as convolutions."""
    places = sorted({int(name.split(".")[1]) for name in tensors if re.match(r"features\.\d+\.", name)})
    rules = _VGG | {rf"^features\.{place}\.weight": f"convs.{index}.weight" for index, place in enumerate(places)}
    rules |= {rf"^features\.{place}\.bias": f"biases.{index}" for index, place in enumerate(places)}
    return {
        name: tensor.reshape(len(tensor), -1) if re.fullmatch(r"hidden\.\d\.weight", name) else tensor
        for name, tensor in _renamed(tensors, rules).items()
    }


def _renamed(tensors: Tensors, rules: Mapping[str, str]) -> Tensors:
    named = {}
    for name, tensor in tensors.items():
        for pattern, replacement in rules.items():
            name = re.sub(pattern, replacement, name)
        named[name] = tensor
    return named


def _resized(positions: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
    side = math.isqrt(len(positions) - 1)
    if grid == (side, side) or side**2 != len(positions) - 1:
        return positions
    square = positions[1:].astype(np.float32).reshape(side, side, -1)
    resized = jax.image.resize(square, (*grid, square.shape[-1]), "cubic")
    return np.concatenate([positions[:1].astype(np.float32), resized.reshape(-1, square.shape[-1])])

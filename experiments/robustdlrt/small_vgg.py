"""As much of the paper's VGG16 as two cores can train."""

import functools

import jax
from flax import nnx

from robustlr import models

_SIDE = 32


def vgg16(key: jax.Array, input_shape: tuple[int, int, int], num_classes: int) -> nnx.Module:
    """Its pretrained convolutions, on pictures that are averaged down to 32 px, under one linear layer."""
    shape, window = (_SIDE, _SIDE, input_shape[-1]), (input_shape[0] // _SIDE, input_shape[1] // _SIDE)
    pretrained, small = (models.create(key, name, shape, num_classes) for name in ("timm/vgg16.tv_in1k", "vgg16"))
    for part in ("normalize", "convs", "biases"):
        setattr(small, part, getattr(pretrained, part))
    return nnx.Sequential(functools.partial(nnx.avg_pool, window_shape=window, strides=window), small)

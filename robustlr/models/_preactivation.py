"""Residual networks of pre-activation blocks: PreActResNet-18 (He et al., 2016) and WideResNet (Zagoruyko and
Komodakis, 2016), as adversarial training uses them on small images."""

from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx

from robustlr.models._blocks import HE, Normalize, batch_norm, conv, scaled

_BY_FAN_OUT = nnx.initializers.variance_scaling(2.0, "fan_out", "normal")


class Block(nnx.Module):
    def __init__(self, n_in: int, n_out: int, stride: int, *, init: Any, rngs: nnx.Rngs) -> None:
        self.bn1 = batch_norm(n_in, rngs=rngs)
        self.conv1 = conv(n_in, n_out, 3, stride=stride, init=init, rngs=rngs)
        self.bn2 = batch_norm(n_out, rngs=rngs)
        self.conv2 = conv(n_out, n_out, 3, init=init, rngs=rngs)
        self.reshapes = stride > 1 or n_in != n_out
        if self.reshapes:
            self.shortcut = conv(n_in, n_out, 1, stride=stride, init=init, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        h = nnx.relu(self.bn1(x))
        return self.conv2(nnx.relu(self.bn2(self.conv1(h)))) + (self.shortcut(h) if self.reshapes else x)


class PreActResNet(nnx.Module):
    """A stem to `widths[0]`, then `depth` blocks at each later width. All stages but the first halve the image."""

    def __init__(
        self, channels: int, num_classes: int, widths: Sequence[int], depth: int, *, init: Any, rngs: nnx.Rngs
    ) -> None:
        self.normalize = Normalize(channels)
        self.stem = conv(channels, widths[0], 3, init=init, rngs=rngs)
        self.blocks: nnx.List = nnx.List([])
        n_in = widths[0]
        for stage, n_out in enumerate(widths[1:]):
            for index in range(depth):
                self.blocks.append(Block(n_in, n_out, 2 if stage and not index else 1, init=init, rngs=rngs))
                n_in = n_out
        self.norm = batch_norm(n_in, rngs=rngs)
        self.head = nnx.Linear(n_in, num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.stem(self.normalize(x))
        for block in self.blocks:
            x = block(x)
        return self.head(nnx.relu(self.norm(x)).mean(axis=(1, 2)))


def preact_resnet18(input_shape: tuple[int, ...], num_classes: int, *, width: float, rngs: nnx.Rngs) -> PreActResNet:
    return PreActResNet(input_shape[-1], num_classes, scaled((64, 64, 128, 256, 512), width), 2, init=HE, rngs=rngs)


def wide_resnet(
    input_shape: tuple[int, ...], num_classes: int, *, depth: int, factor: int, width: float, rngs: nnx.Rngs
) -> PreActResNet:
    widths = scaled((16, 16 * factor, 32 * factor, 64 * factor), width)
    return PreActResNet(input_shape[-1], num_classes, widths, (depth - 4) // 6, init=_BY_FAN_OUT, rngs=rngs)

"""ResNet (He et al., 2016), with the stride on the 3 x 3 convolution and the names of timm's checkpoints."""

import re
from typing import NamedTuple

import jax
from flax import nnx

from robustlr.models._blocks import Normalize, batch_norm, classifier, conv
from robustlr.models._pooling import overlapping_max_pool


class Stages(NamedTuple):
    """The kind of block, the channels of the first convolution, and each stage's channels and number of blocks."""

    kind: str
    stem: int
    widths: tuple[int, ...]
    depths: tuple[int, ...]

    @property
    def name(self) -> str:
        stages = "-".join(f"{width}x{depth}" for width, depth in zip(self.widths, self.depths, strict=True))
        usual = (name for name, known in USUAL_STAGES.items() if known == self)
        return next(usual, f"resnet-{self.kind}-{self.stem}-{stages}")


USUAL_STAGES = {
    "resnet18": Stages("basic", 64, (64, 128, 256, 512), (2, 2, 2, 2)),
    "resnet50": Stages("bottleneck", 64, (256, 512, 1024, 2048), (3, 4, 6, 3)),
}


def stages_of(name: str) -> Stages | None:
    """Those of a name such as `resnet-basic-64-64x3-128x4-256x6-512x3`, which is ResNet-34."""
    if not (parts := re.fullmatch(r"resnet-(basic|bottleneck)-([1-9]\d*)((?:-[1-9]\d*x[1-9]\d*)+)", name)):
        return None
    numbers = tuple(map(int, re.findall(r"\d+", parts[3])))
    return Stages(parts[1], int(parts[2]), numbers[::2], numbers[1::2])


class Block(nnx.Module):
    def __init__(self, n_in: int, n_out: int, stride: int, *, bottleneck: bool, rngs: nnx.Rngs) -> None:
        self.bottleneck = bottleneck
        width = max(n_out // 4, 1) if bottleneck else n_out
        self.conv1 = conv(n_in, width, 1, rngs=rngs) if bottleneck else conv(n_in, width, 3, stride=stride, rngs=rngs)
        self.bn1 = batch_norm(width, rngs=rngs)
        self.conv2 = conv(width, width, 3, stride=stride if bottleneck else 1, rngs=rngs)
        self.bn2 = batch_norm(width, rngs=rngs)
        if bottleneck:
            self.conv3 = conv(width, n_out, 1, rngs=rngs)
            self.bn3 = batch_norm(n_out, rngs=rngs)
        self.downsample: nnx.List = nnx.List([])
        if stride > 1 or n_in != n_out:
            self.downsample.append(conv(n_in, n_out, 1, stride=stride, rngs=rngs))
            self.downsample.append(batch_norm(n_out, rngs=rngs))

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x)))))
        if self.bottleneck:
            y = self.bn3(self.conv3(nnx.relu(y)))
        for layer in self.downsample:
            x = layer(x)
        return nnx.relu(x + y)


class ResNet(nnx.Module):
    def __init__(self, input_shape: tuple[int, ...], num_classes: int, *, stages: Stages, rngs: nnx.Rngs) -> None:
        self.normalize = Normalize(input_shape[-1])
        self.conv1 = conv(input_shape[-1], stages.stem, 7, stride=2, rngs=rngs)
        self.bn1 = batch_norm(stages.stem, rngs=rngs)
        channels, self.stages = stages.stem, len(stages.depths)
        for stage, (width, count) in enumerate(zip(stages.widths, stages.depths, strict=True)):
            blocks = []
            for index in range(count):
                stride = 2 if stage and not index else 1
                blocks.append(Block(channels, width, stride, bottleneck=stages.kind == "bottleneck", rngs=rngs))
                channels = width
            setattr(self, f"layer{stage + 1}", nnx.List(blocks))
        self.fc = classifier(channels, num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.relu(overlapping_max_pool(self.bn1(self.conv1(self.normalize(x)))))
        for stage in range(self.stages):
            for block in getattr(self, f"layer{stage + 1}"):
                x = block(x)
        return self.fc(x.mean(axis=(1, 2)))

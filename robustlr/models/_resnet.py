"""ResNet (He et al., 2016), with the stride on the 3 x 3 convolution and the names of timm's checkpoints."""

import jax
from flax import nnx

from robustlr.models._blocks import Normalize, batch_norm, conv
from robustlr.models._pooling import overlapping_max_pool

STAGES = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}


class Block(nnx.Module):
    def __init__(self, n_in: int, width: int, stride: int, *, bottleneck: bool, rngs: nnx.Rngs) -> None:
        self.bottleneck = bottleneck
        self.n_out = 4 * width if bottleneck else width
        self.conv1 = conv(n_in, width, 1, rngs=rngs) if bottleneck else conv(n_in, width, 3, stride=stride, rngs=rngs)
        self.bn1 = batch_norm(width, rngs=rngs)
        self.conv2 = conv(width, width, 3, stride=stride if bottleneck else 1, rngs=rngs)
        self.bn2 = batch_norm(width, rngs=rngs)
        if bottleneck:
            self.conv3 = conv(width, self.n_out, 1, rngs=rngs)
            self.bn3 = batch_norm(self.n_out, rngs=rngs)
        self.downsample: nnx.List = nnx.List([])
        if stride > 1 or n_in != self.n_out:
            self.downsample.append(conv(n_in, self.n_out, 1, stride=stride, rngs=rngs))
            self.downsample.append(batch_norm(self.n_out, rngs=rngs))

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x)))))
        if self.bottleneck:
            y = self.bn3(self.conv3(nnx.relu(y)))
        for layer in self.downsample:
            x = layer(x)
        return nnx.relu(x + y)


class ResNet(nnx.Module):
    def __init__(self, input_shape: tuple[int, ...], num_classes: int, *, depth: int, rngs: nnx.Rngs) -> None:
        self.normalize = Normalize(input_shape[-1])
        self.conv1 = conv(input_shape[-1], 64, 7, stride=2, rngs=rngs)
        self.bn1 = batch_norm(64, rngs=rngs)
        channels, stages = 64, []
        for stage, count in enumerate(STAGES[depth]):
            blocks = []
            for index in range(count):
                stride = 2 if stage and not index else 1
                blocks.append(Block(channels, 64 * 2**stage, stride, bottleneck=depth >= 50, rngs=rngs))
                channels = blocks[-1].n_out
            stages.append(nnx.List(blocks))
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.fc = nnx.Linear(channels, num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.relu(overlapping_max_pool(self.bn1(self.conv1(self.normalize(x)))))
        for block in (*self.layer1, *self.layer2, *self.layer3, *self.layer4):
            x = block(x)
        return self.fc(x.mean(axis=(1, 2)))

"""Small models for training from scratch."""

import itertools
import math

import jax
from flax import nnx

from robustlr.models._blocks import HE, Normalize, batch_norm, conv, scaled
from robustlr.models._pooling import max_pool

# For a regression. The network then starts near the targets' mean, and is slower to fit the noise of a small table.
# A third of it fits nonlinear targets less well.
_GAIN_OF_ONE_OUTPUT = 0.03


class MLP(nnx.Module):
    """Three hidden layers of 512 units on the flattened input."""

    def __init__(self, input_shape: tuple[int, ...], num_classes: int, *, width: float, rngs: nnx.Rngs) -> None:
        widths = (math.prod(input_shape), *scaled((512, 512, 512), width))
        self.normalize = Normalize(input_shape[-1])
        self.hidden = nnx.List([nnx.Linear(a, b, kernel_init=HE, rngs=rngs) for a, b in itertools.pairwise(widths)])
        self.head = nnx.Linear(widths[-1], num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.normalize(x).reshape(x.shape[0], -1)
        for layer in self.hidden:
            x = nnx.relu(layer(x))
        return self.head(x) * _GAIN_OF_ONE_OUTPUT if self.head.out_features == 1 else self.head(x)


class CNN(nnx.Module):
    """Seven 3 x 3 convolutions with BatchNorm, three poolings and a global average: 1.2 million parameters."""

    activation = staticmethod(nnx.relu)

    def __init__(self, input_shape: tuple[int, ...], num_classes: int, *, width: float, rngs: nnx.Rngs) -> None:
        widths = (input_shape[-1], *scaled((32, 64, 64, 128, 128, 256, 256), width))
        self.normalize = Normalize(input_shape[-1])
        self.convs = nnx.List([conv(a, b, 3, rngs=rngs) for a, b in itertools.pairwise(widths)])
        self.norms = nnx.List([batch_norm(width, rngs=rngs) for width in widths[1:]])
        self.head = nnx.Linear(widths[-1], num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.normalize(x)
        for index, (layer, norm) in enumerate(zip(self.convs, self.norms, strict=True)):
            x = layer(x)
            x = self.activation(norm(max_pool(x) if index in (0, 2, 4) else x))
        return self.head(x.mean(axis=(1, 2)))


class SmoothCNN(CNN):
    """With SiLU, as smooth activations suit adversarial training (Xie et al., 2020)."""

    activation = staticmethod(nnx.silu)


class ConvNet(nnx.Module):
    """The MNIST network of Wong et al. (2020): two 4 x 4 convolutions of stride 2, and one hidden layer."""

    def __init__(self, input_shape: tuple[int, ...], num_classes: int, *, width: float, rngs: nnx.Rngs) -> None:
        (rows, columns, channels), (first, second, hidden) = input_shape, scaled((16, 32, 100), width)
        self.normalize = Normalize(channels)
        pairs = (channels, first), (first, second)
        self.convs = nnx.List([nnx.Conv(a, b, (4, 4), 2, padding=1, rngs=rngs) for a, b in pairs])
        self.hidden = nnx.Linear((rows // 4) * (columns // 4) * second, hidden, rngs=rngs)
        self.head = nnx.Linear(hidden, num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.normalize(x)
        for layer in self.convs:
            x = nnx.relu(layer(x))
        return self.head(nnx.relu(self.hidden(x.reshape(x.shape[0], -1))))

"""VGG (Simonyan and Zisserman, 2015) without BatchNorm, as in the RobustDLRT paper."""

import itertools

import jax
import jax.numpy as jnp
from flax import nnx

from robustlr.models._blocks import HE, Normalize, classifier, conv
from robustlr.models._pooling import adaptive_average_pool, max_pool

STAGES = {11: (1, 1, 2, 2, 2), 16: (2, 2, 3, 3, 3)}
WIDTHS = (64, 128, 256, 512, 512)


class VGG(nnx.Module):
    """The small head maps 512 averaged channels to the classes; the large one is the paper's."""

    def __init__(
        self, input_shape: tuple[int, ...], num_classes: int, *, depth: int, large_head: bool, rngs: nnx.Rngs
    ) -> None:
        widths = [width for width, count in zip(WIDTHS, STAGES[depth], strict=True) for _ in range(count)]
        self.stage_ends = tuple(itertools.accumulate(STAGES[depth]))
        self.normalize = Normalize(input_shape[-1])
        pairs = itertools.pairwise([input_shape[-1], *widths])
        self.convs = nnx.List([conv(a, b, 3, rngs=rngs) for a, b in pairs])
        self.biases = nnx.List([nnx.Param(jnp.zeros(width)) for width in widths])
        hidden = (512 * 7 * 7, 4096, 4096) if large_head else (512,)
        self.hidden = nnx.List([nnx.Linear(a, b, kernel_init=HE, rngs=rngs) for a, b in itertools.pairwise(hidden)])
        self.dropouts = nnx.List([nnx.Dropout(0.5, rngs=rngs) for _ in self.hidden])
        self.head = classifier(hidden[-1], num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.normalize(x)
        for count, (layer, bias) in enumerate(zip(self.convs, self.biases, strict=True), 1):
            x = max_pool(layer(x)) if count in self.stage_ends else layer(x)
            x = nnx.relu(x + bias[...])  # Both commute with the pooling, and cost a quarter as much after it.
        if not len(self.hidden):
            return self.head(x.mean(axis=(1, 2)))
        x = adaptive_average_pool(x, 7).transpose(0, 3, 1, 2).reshape(x.shape[0], -1)
        for linear, dropout in zip(self.hidden, self.dropouts, strict=True):
            x = dropout(nnx.relu(linear(x)))
        return self.head(x)

"""The vision transformer (Dosovitskiy et al., 2021), which classifies by its class token.

DINOv2 (Oquab et al., 2023) also scales each residual branch by channel, and joins the patches' mean to that token.
"""

import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from robustlr.models._attention import ACTIVATIONS, attend
from robustlr.models._blocks import Constant, Normalize, classifier

_START = nnx.initializers.truncated_normal(0.02)
_LETTERS = {"t": (192, 12, 3, 768), "s": (384, 12, 6, 1536), "b": (768, 12, 12, 3072), "l": (1024, 24, 16, 4096)}


class Sizes(NamedTuple):
    width: int
    depth: int
    heads: int
    hidden: int
    patch: int
    family: str = "vit"  # Or "dinov2".

    @property
    def name(self) -> str:
        letter = next((letter for letter, sizes in _LETTERS.items() if sizes == self[:4]), None)
        return f"{self.family}-{letter}{self.patch}" if letter else "-".join(map(str, (self.family, *self[:5])))


def sizes_of(name: str) -> Sizes | None:
    """Those of `vit-b16` and the like, or of `vit-WIDTH-DEPTH-HEADS-HIDDEN-PATCH`; or the same with `dinov2`."""
    if short := re.fullmatch(r"(vit|dinov2)-([tsbl])([1-9]\d*)", name):
        return Sizes(*_LETTERS[short[2]], int(short[3]), short[1])
    if not re.fullmatch(r"(vit|dinov2)(-[1-9]\d*){5}", name):
        return None
    family, *numbers = name.split("-")
    width, depth, heads, hidden, patch = map(int, numbers)
    return Sizes(width, depth, heads, hidden, patch, family)


class Norm(nnx.Module):
    """Layer normalisation. Checkpoints differ in its epsilon, which the model therefore stores."""

    def __init__(self, width: int) -> None:
        self.scale, self.bias = nnx.Param(jnp.ones(width)), nnx.Param(jnp.zeros(width))

    def __call__(self, x: jax.Array, epsilon: jax.Array) -> jax.Array:
        x = x - x.mean(-1, keepdims=True)
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + epsilon) * self.scale[...] + self.bias[...]


class Block(nnx.Module):
    def __init__(self, sizes: Sizes, *, rngs: nnx.Rngs) -> None:
        def linear(n_in: int = sizes.width, n_out: int = sizes.width) -> nnx.Linear:
            return nnx.Linear(n_in, n_out, kernel_init=_START, rngs=rngs)

        self.heads, self.norm1, self.norm2 = sizes.heads, Norm(sizes.width), Norm(sizes.width)
        self.query, self.key, self.value, self.out = linear(), linear(), linear(), linear()
        self.up, self.down = linear(n_out=sizes.hidden), linear(n_in=sizes.hidden)
        self.scaled = sizes.family == "dinov2"
        if self.scaled:
            self.scale1, self.scale2 = (nnx.Param(jnp.ones(sizes.width)) for _ in range(2))

    def __call__(self, x: jax.Array, epsilon: jax.Array) -> jax.Array:
        y, split = self.norm1(x, epsilon), (*x.shape[:2], self.heads, x.shape[2] // self.heads)
        q, k, v = (layer(y).reshape(split) for layer in (self.query, self.key, self.value))
        y = self.out(attend(q, k, v, None, lambda weights: weights))
        x = x + (y * self.scale1[...] if self.scaled else y)
        y = self.down(ACTIVATIONS["gelu"](self.up(self.norm2(x, epsilon))))
        return x + (y * self.scale2[...] if self.scaled else y)


class ViT(nnx.Module):
    def __init__(self, input_shape: tuple[int, ...], num_classes: int, *, sizes: Sizes, rngs: nnx.Rngs) -> None:
        (rows, columns, channels), patch = input_shape, sizes.patch
        if rows % patch or columns % patch:
            raise ValueError(
                f"model {sizes.name} needs sides that are multiples of {patch}, got {rows} x {columns}. For pictures, "
                "give --image-size."
            )
        if sizes.width % sizes.heads:
            raise ValueError(f"model {sizes.name} needs a width that is a multiple of its {sizes.heads} heads.")
        self.grid = rows // patch, columns // patch
        self.normalize, self.epsilon = Normalize(channels), Constant(jnp.array(1e-6))
        self.patches = nnx.Conv(channels, sizes.width, (patch, patch), patch, padding="VALID", rngs=rngs)
        self.token = nnx.Param(jnp.zeros(sizes.width))
        self.positions = nnx.Param(_START(rngs.params(), (1 + self.grid[0] * self.grid[1], sizes.width)))
        self.blocks = nnx.List([Block(sizes, rngs=rngs) for _ in range(sizes.depth)])
        self.norm, self.joins_mean = Norm(sizes.width), sizes.family == "dinov2"
        self.head = classifier(sizes.width * (2 if self.joins_mean else 1), num_classes, init=_START, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x, epsilon = self.patches(self.normalize(x)), self.epsilon[...]
        count, rows, columns, width = x.shape
        tokens = jnp.broadcast_to(self.token[...], (count, 1, width)), x.reshape(count, rows * columns, width)
        x = jnp.concatenate(tokens, 1) + self.positions[...]
        for block in self.blocks:
            x = block(x, epsilon)
        if not self.joins_mean:
            return self.head(self.norm(x[:, 0], epsilon))
        x = self.norm(x, epsilon)
        return self.head(jnp.concatenate([x[:, 0], x[:, 1:].mean(1)], -1))

"""The vision transformer (Dosovitskiy et al., 2021), which classifies by its class token."""

import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from robustlr.models._attention import ACTIVATIONS, attend
from robustlr.models._blocks import Constant, Normalize

_START = nnx.initializers.truncated_normal(0.02)
_LETTERS = {"t": (192, 12, 3, 768), "s": (384, 12, 6, 1536), "b": (768, 12, 12, 3072), "l": (1024, 24, 16, 4096)}


class Sizes(NamedTuple):
    width: int
    depth: int
    heads: int
    hidden: int
    patch: int

    @property
    def name(self) -> str:
        letter = next((letter for letter, sizes in _LETTERS.items() if sizes == self[:4]), None)
        return f"vit-{letter}{self.patch}" if letter else "-".join(map(str, ("vit", *self)))


def sizes_of(name: str) -> Sizes | None:
    """Those of `vit-b16` and the like, or of `vit-WIDTH-DEPTH-HEADS-HIDDEN-PATCH`."""
    if short := re.fullmatch(r"vit-([tsbl])([1-9]\d*)", name):
        return Sizes(*_LETTERS[short[1]], int(short[2]))
    return Sizes(*map(int, name.split("-")[1:])) if re.fullmatch(r"vit(-[1-9]\d*){5}", name) else None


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

    def __call__(self, x: jax.Array, epsilon: jax.Array) -> jax.Array:
        y, split = self.norm1(x, epsilon), (*x.shape[:2], self.heads, x.shape[2] // self.heads)
        q, k, v = (layer(y).reshape(split) for layer in (self.query, self.key, self.value))
        x = x + self.out(attend(q, k, v, None, lambda weights: weights))
        return x + self.down(ACTIVATIONS["gelu"](self.up(self.norm2(x, epsilon))))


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
        self.norm, self.head = Norm(sizes.width), nnx.Linear(sizes.width, num_classes, kernel_init=_START, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x, epsilon = self.patches(self.normalize(x)), self.epsilon[...]
        count, rows, columns, width = x.shape
        tokens = jnp.broadcast_to(self.token[...], (count, 1, width)), x.reshape(count, rows * columns, width)
        x = jnp.concatenate(tokens, 1) + self.positions[...]
        for block in self.blocks:
            x = block(x, epsilon)
        return self.head(self.norm(x[:, 0], epsilon))

"""The Square attack's view of an example: an image with windows and patterns on it."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

_MOST_CHANNELS = 4


@dataclasses.dataclass(frozen=True)
class Canvas:
    """Examples of some `shape` as `[height, width, channels]`. Flat features are a strip: one row, one channel."""

    shape: tuple[int, ...]
    height: int
    width: int
    channels: int
    channels_first: bool

    @classmethod
    def of(cls, shape: tuple[int, ...], image_shape: tuple[int, ...] | None, channels_first: bool | None) -> "Canvas":
        image = shape if image_shape is None else image_shape
        if math.prod(image) != math.prod(shape) or min(image) < 1:
            raise ValueError(f"image_shape must hold the {math.prod(shape)} values of an example, got {image_shape}.")
        if len(image) < 3:
            image, channels_first = (*image, 1), False
        if channels_first is None:
            channels_first = image[0] in (1, 3) and image[-1] > _MOST_CHANNELS
        channels, space = (image[0], image[1:]) if channels_first else (image[-1], image[:-1])
        height, width = math.prod(space[:-1]), space[-1]
        if height * width == 1:
            return cls(shape, 1, channels, 1, False)
        return cls(shape, *((1, height) if width == 1 else (height, width)), channels, channels_first)

    @property
    def is_strip(self) -> bool:
        return self.height == 1

    def to_planes(self, x: jax.Array) -> jax.Array:
        """`[batch, channels, height, width]`, in which a channel's sums run over neighbouring values."""
        if self.channels_first:
            return x.reshape(len(x), self.channels, self.height, self.width)
        return jnp.moveaxis(x.reshape(len(x), self.height, self.width, self.channels), -1, 1)

    def from_planes(self, planes: jax.Array) -> jax.Array:
        return (planes if self.channels_first else jnp.moveaxis(planes, 1, -1)).reshape(len(planes), *self.shape)

    def window(self, share: float, *, odd: bool) -> tuple[int, int]:
        """The height and width of a window over that share of the pixels. An `odd` one is at least 3 wide."""
        pixels = share * self.height * self.width
        side = max(round(pixels if self.is_strip else math.sqrt(pixels)), 3 if odd else 1)
        side += odd and side % 2 == 0
        return (1, min(side, self.width)) if self.is_strip else (min(side, self.height, self.width),) * 2

    def tile(self) -> tuple[int, int]:
        return (1, max(self.width // 5, 1)) if self.is_strip else (max(min(self.height, self.width) // 5, 1),) * 2

    def place(self, sizes: jax.Array, uniform: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Windows of `sizes` `[batch, 2]` at random corners: their masks, and each row's and column's place in them."""
        slack = jnp.array([self.height, self.width]) - sizes
        corner = jnp.minimum((uniform * (slack + 1)).astype(jnp.int32), slack)[:, :, None, None, None]
        rows, columns = jnp.arange(self.height)[:, None] - corner[:, 0], jnp.arange(self.width) - corner[:, 1]
        height, width = (sizes[:, axis, None, None, None] for axis in range(2))
        return (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width), rows, columns


def patterns(height: int, width: int) -> np.ndarray:
    """Two opposite bumps of unit norm together, in both orientations: `[2, height, width]`."""
    if height == 1 and width > 1:
        return np.stack([_bumps(width, 1).T] * 2)
    return np.stack([_bumps(height, width), _bumps(height, width).T])


def _bumps(height: int, width: int) -> np.ndarray:
    both = np.concatenate([_bump(height // 2, width), -_bump(height - height // 2, width)])
    return both / np.linalg.norm(both)


def _bump(height: int, width: int) -> np.ndarray:
    """Concentric rectangles that rise towards the centre, the m-th from it by 1 / (m + 1)^2."""
    ring = np.maximum.outer(abs(np.arange(height) - height // 2), abs(np.arange(width) - width // 2))
    rises = 1 / np.arange(1, max(height, width) // 2 + 2) ** 2
    bump = np.cumsum(rises[::-1])[::-1][ring]
    return bump / (np.linalg.norm(bump) or 1)

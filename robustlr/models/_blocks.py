"""Pieces that the zoo's models share. Images are channels-last."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

HE = nnx.initializers.he_normal()
_LECUN = nnx.initializers.lecun_normal()


class Constant(nnx.Variable):
    """A value that belongs to the model and is never trained."""


class Normalize(nnx.Module):
    """Standardises each channel inside the model, so that attack radii stay in the units of the data."""

    def __init__(self, channels: int) -> None:
        self.mean = Constant(jnp.zeros(channels))
        self.std = Constant(jnp.ones(channels))

    def __call__(self, x: jax.Array) -> jax.Array:
        return (x - self.mean[...]) / self.std[...]


def conv(n_in: int, n_out: int, size: int, *, stride: int = 1, init: Any = HE, rngs: nnx.Rngs) -> nnx.Conv:
    """Padded evenly on both sides, as PyTorch's checkpoints expect."""
    return nnx.Conv(n_in, n_out, (size, size), stride, padding=size // 2, use_bias=False, kernel_init=init, rngs=rngs)


def batch_norm(channels: int, *, rngs: nnx.Rngs) -> nnx.BatchNorm:
    return nnx.BatchNorm(channels, momentum=0.9, rngs=rngs)


class NoClassifier(nnx.Module):
    def __call__(self, features: jax.Array) -> jax.Array:
        return features


def classifier(n_in: int, num_classes: int, *, init: Any = _LECUN, rngs: nnx.Rngs) -> nnx.Linear | NoClassifier:
    """A model of no classes gives its features."""
    return nnx.Linear(n_in, num_classes, kernel_init=init, rngs=rngs) if num_classes else NoClassifier()


def scaled(widths: tuple[int, ...], multiplier: float) -> tuple[int, ...]:
    return tuple(max(round(width * multiplier), 1) for width in widths)

"""Models as a user would pass them to `--model`."""

import math

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx

from robustlr import data


class Small(nnx.Module):
    def __init__(self, channels, classes, rngs):
        self.first = nnx.Conv(channels, 16, (3, 3), strides=2, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(16, momentum=0.9, rngs=rngs)
        self.conv = nnx.Conv(16, 32, (3, 3), strides=2, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(128, classes, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(self.conv(nnx.relu(self.norm(self.first(x)))))
        return self.head(self.dropout(x.reshape(len(x), -1)))


class Stack(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x, train):
        x = nn.relu(nn.BatchNorm(not train, momentum=0.9)(nn.Dense(48)(x.reshape(len(x), -1))))
        x = nn.Dropout(0.1, deterministic=not train)(nn.relu(nn.Dense(48, name="<b>$x_$")(x)))
        return nn.Dense(self.classes)(x)


class Fragile(nn.Module):
    """Its gradient is NaN for a batch that holds a negative first feature."""

    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(x * jnp.sqrt(x[:, :1]))


class Noisy(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = x + jax.random.normal(self.make_rng("dropout"), x.shape) if train else x
        return nn.Dense(10)(x.reshape(len(x), -1))


def small(key, input_shape, num_classes):
    return Small(input_shape[-1], num_classes, nnx.Rngs(key))


def stack(key, input_shape, num_classes):
    return Stack(num_classes)


def fragile(key, input_shape, num_classes):
    return Fragile()


def misshapen(key, input_shape, num_classes):
    return Stack(num_classes + 1)


def noisy(key, input_shape, num_classes):
    return Noisy()


def linear(key, input_shape, num_classes):
    return nnx.Linear(input_shape[0], num_classes, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(key))


def normalized(key, input_shape, num_classes):
    rngs, flat = nnx.Rngs(key), lambda x: x.reshape(len(x), -1)
    first = nnx.Conv(1, 8, (3, 3), 2, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.relu, flat
    return nnx.Sequential(*first, nnx.Linear(128, 32, rngs=rngs), nnx.relu, nnx.Linear(32, num_classes, rngs=rngs))


class Pooled(nn.Module):
    """It pads, pools in both ways, and needs its batch's size."""

    classes: int

    @nn.compact
    def __call__(self, x):
        x = nn.max_pool(nn.Conv(8, (3, 3))(jnp.pad(x, [(0, 0), (1, 0), (0, 2), (0, 0)])), (3, 3), (2, 2), "SAME")
        x = nn.avg_pool(nn.relu(nn.Conv(16, (3, 3))(x)), (2, 2), (2, 2), "SAME")
        return nn.Dense(self.classes)(x.reshape(len(x), -1))


def pooled(key, input_shape, num_classes):
    return Pooled(num_classes)


class Residual(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.relu(nn.Dense(x.shape[-1])(x)), None


class Scanned(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x):
        blocks = nn.scan(nn.remat(Residual), variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
        return nn.Dense(self.classes)(blocks(name="blocks")(nn.Dense(24)(x.reshape(len(x), -1)), None)[0])


def scanned(key, input_shape, num_classes):
    return Scanned(num_classes)


class Projected(nn.Module):
    """Its first layer is a random constant, and it squeezes its features."""

    classes: int
    projection: jax.Array

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.classes)(jnp.tanh(x.reshape(len(x), 1, -1) @ self.projection).squeeze())


def projected(key, input_shape, num_classes):
    return Projected(num_classes, jax.random.normal(key, (64, 32)) / 4)


class Dropping(nnx.Module):
    """Its scan carries dropout's keys."""

    def __init__(self, channels, classes, rngs):
        @nnx.split_rngs(splits=2)
        @nnx.vmap
        def blocks(rngs):
            return nnx.Sequential(nnx.Linear(24, 24, rngs=rngs), nnx.relu, nnx.Dropout(0.1, rngs=rngs))

        self.first, self.head = nnx.Linear(channels, 24, rngs=rngs), nnx.Linear(24, classes, rngs=rngs)
        self.blocks = blocks(rngs)

    def __call__(self, x):
        apply = nnx.scan(lambda x, block: x + block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.head(apply(self.first(x.mean((1, 2))), self.blocks))


def dropping(key, input_shape, num_classes):
    return Dropping(input_shape[-1], num_classes, nnx.Rngs(key))


def flat(key, input_shape, num_classes):
    return nnx.Sequential(lambda x: x.reshape(len(x), -1), linear(key, [math.prod(input_shape)], num_classes))


def nearest_mean(key, input_shape, num_classes):
    """Comes with weights that classify digits, through a middle kernel of rank 10."""
    train, rngs = data.load("digits").train, nnx.Rngs(key)
    means = jnp.stack([train.x[train.y == digit].mean(0).ravel() for digit in range(10)], 1)
    layers = [nnx.Linear(64, width, rngs=rngs) for width in (64, 64, 10)]
    for layer, kernel in zip(layers, (jnp.eye(64), means @ jnp.eye(10, 64), jnp.eye(64, 10)), strict=True):
        layer.kernel[...] = kernel
    layers[-1].bias[...] = -jnp.sum(means**2, 0) / 2
    return nnx.Sequential(lambda x: x.reshape(len(x), -1), *layers)


class Unbiased(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.Dense(128, use_bias=False)(nn.tanh(x)), None


class Deep(nn.Module):
    """Its layers lie along the second axis, as MaxText's do."""

    @nn.compact
    def __call__(self, x):
        blocks = nn.scan(Unbiased, variable_axes={"params": 1}, split_rngs={"params": True}, length=3)
        return nn.Dense(10)(blocks()(nn.Dense(128)(x.reshape(len(x), -1)), None)[0])


def deep(key, input_shape, num_classes):
    return Deep()

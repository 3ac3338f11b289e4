"""The networks in JAX, their adversarial training, and robustlr's attacks on them."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import linen

import robustlr
from experiments.attacks.subjects import Subject, Weights, subject_for
from robustlr import data, training

PGD_STEPS = 40
_BATCH = 128


def network(weights: Any, x: Any) -> jax.Array:
    subject, x = subject_for(x), 4 * x - 2
    for n, convolution in enumerate(subject.convolutions):
        strides, axes = (convolution.stride,) * 2, ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(x, weights[f"kernel{n}"], strides, [(1, 1)] * 2, dimension_numbers=axes)
        x = jax.nn.relu(x + weights[f"bias{n}"])
    x = jax.nn.relu(x.reshape(len(x), -1) @ weights["hidden"] + weights["hidden_bias"])
    return x @ weights["head"] + weights["head_bias"]


class _Module(linen.Module):
    """`network`, for the trainer."""

    classes: int

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shapes, kernel = _shapes(subject_for(x), x.shape[1:], self.classes), linen.initializers.lecun_normal()
        weights = {n: self.param(n, linen.initializers.zeros if len(s) == 1 else kernel, s) for n, s in shapes.items()}
        return network(weights, x)


def module(key: jax.Array, input_shape: tuple[int, ...], classes: int) -> linen.Module:
    return _Module(classes)


def recipe(source: str, dataset: data.Dataset, steps: int) -> training.Config:
    """PGD training for about that many steps, at a radius that grows over the first third of them."""
    subject = subject_for(dataset.train.x)
    (norm, eps), batch_size = subject.threats[0], min(_BATCH, len(dataset.train))
    return training.Config(
        data=source,
        model=f"{__name__}:module",
        method="dense",
        adversarial="pgd",
        adversarial_steps=subject.pgd_steps,
        norm=norm,
        eps=(eps,),
        eps_warmup=1 / 3,
        epochs=math.ceil(steps / (len(dataset.train) // batch_size)),
        batch_size=batch_size,
        learning_rate=2e-3,
        warmup=0.3,
        weight_decay=0.05,
        augment="shift-flip" if dataset.input_shape[-1] == 3 else "none",
        validation=0,
        monitor_examples=0,
        attack_examples=0,
    )


def train(source: str, dataset: data.Dataset, steps: int, folder: Path) -> Weights:
    training.train(recipe(source, dataset, steps), folder)
    return jax.device_get(training.load(folder).params)


def prepare(
    attack: str, seed: int, weights: Weights, x: np.ndarray, y: np.ndarray, norm: str, eps: float
) -> Callable[[], Any]:
    """A call that gives the adversarial inputs."""
    key = jax.random.key(seed)
    if attack == "pgd":
        pgd = jax.jit(functools.partial(robustlr.attacks.pgd, key, network, norm=norm, eps=eps, steps=PGD_STEPS))
        problem = jax.device_put((weights, x, y))
        return lambda: np.asarray(pgd(*problem).adversarial)
    ensemble = attack if attack == "standard" else [attack]
    options: dict[str, Any] = {"norm": norm, "eps": eps, "ensemble": ensemble, "progress": False}
    return lambda: training.evaluate(key, network, weights, x, y, **options).adversarial


def _shapes(subject: Subject, shape: tuple[int, ...], classes: int) -> dict[str, tuple[int, ...]]:
    (height, width, channels), shapes = shape, dict[str, tuple[int, ...]]()
    for n, (n_out, window, stride) in enumerate(subject.convolutions):
        shapes |= {f"kernel{n}": (window, window, channels, n_out), f"bias{n}": (n_out,)}
        height, width, channels = (height + 2 - window) // stride + 1, (width + 2 - window) // stride + 1, n_out
    shapes |= {"hidden": (height * width * channels, subject.hidden), "hidden_bias": (subject.hidden,)}
    return shapes | {"head": (subject.hidden, classes), "head_bias": (classes,)}

"""The networks in JAX, their adversarial training, and robustlr's attacks on them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import robustlr
from experiments.attacks.subjects import Subject, Weights, subject_for
from robustlr import data, training
from robustlr.data._dataset import as_inputs
from robustlr.training._augment import augment

KEY = jax.random.key(0)
PGD_STEPS = 40
_BATCH = 128


def device() -> str:
    return jax.devices()[0].device_kind


def network(weights: Any, x: Any) -> jax.Array:
    subject, x = subject_for(x), 4 * x - 2
    for n, convolution in enumerate(subject.convolutions):
        strides, axes = (convolution.stride,) * 2, ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(x, weights[f"kernel{n}"], strides, [(1, 1)] * 2, dimension_numbers=axes)
        x = jax.nn.relu(x + weights[f"bias{n}"])
    x = jax.nn.relu(x.reshape(len(x), -1) @ weights["hidden"] + weights["hidden_bias"])
    return x @ weights["head"] + weights["head_bias"]


def train(dataset: data.Dataset, steps: int) -> Weights:
    """PGD training, at a radius that grows over the first third of the run."""
    subject, rng = subject_for(dataset.train.x), np.random.default_rng(0)
    (norm, eps), model = subject.threats[0], robustlr.factored(network)
    optimizer = optax.adamw(optax.cosine_onecycle_schedule(steps, 2e-3), weight_decay=0.05)
    attack = functools.partial(robustlr.attacks.pgd, norm=norm, steps=subject.pgd_steps, keep="last")

    @jax.jit
    def step(weights: Weights, state: Any, index: int, x: jax.Array, y: jax.Array) -> tuple[Any, Any]:
        shift_key, attack_key = jax.random.split(jax.random.fold_in(KEY, index))
        x = as_inputs(augment(shift_key, x, "shift-flip" if x.shape[-1] == 3 else "none"))
        x = attack(attack_key, network, weights, x, y, eps=eps * jnp.minimum(3 * index / steps, 1)).adversarial
        grads = jax.grad(lambda w: optax.softmax_cross_entropy_with_integer_labels(model(w, x), y).mean())(weights)
        updates, state = optimizer.update(grads, state, weights)
        return optax.apply_updates(weights, updates), state

    weights = _first_weights(rng, subject, dataset.input_shape, len(dataset.classes))
    state = optimizer.init(weights)
    for index in range(steps):
        batch = dataset.train.take(rng.integers(len(dataset.train), size=_BATCH))
        weights, state = step(weights, state, index, batch.x, batch.y)
    return jax.device_get(weights)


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


def _first_weights(rng: np.random.Generator, subject: Subject, shape: tuple[int, ...], classes: int) -> Weights:
    (height, width, channels), shapes = shape, dict[str, tuple[int, ...]]()
    for n, (n_out, window, stride) in enumerate(subject.convolutions):
        shapes |= {f"kernel{n}": (window, window, channels, n_out), f"bias{n}": (n_out,)}
        height, width, channels = (height + 2 - window) // stride + 1, (width + 2 - window) // stride + 1, n_out
    shapes |= {"hidden": (height * width * channels, subject.hidden), "hidden_bias": (subject.hidden,)}
    shapes |= {"head": (subject.hidden, classes), "head_bias": (classes,)}
    return {
        name: (len(s) > 1) * rng.standard_normal(s, np.float32) / math.sqrt(math.prod(s[:-1]))
        for name, s in shapes.items()
    }

"""Initialises and trains one very wide layer from its shape alone, and reports the peak memory.

python -m experiments.speed.wide_layer --scale cpu
"""

import argparse
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

import robustlr
from experiments.harness.trainer import peak_device_bytes
from experiments.harness.workers import peak_host_bytes

WIDTHS = {"smoke": 500, "cpu": 50_000, "paper": 50_000}
RANK, BATCH, STEPS = 32, 32, 30
_OPTIMIZER = robustlr.optim.dlrt(optax.adam(0.05), beta=0.001)


def _loss(kernel: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.sum((x @ kernel - x) ** 2) / BATCH


def start(width: int) -> tuple[Any, Any, jax.Array]:
    """The arguments of the first step."""
    weight_key, data_key = jax.random.split(jax.random.key(0))
    x = jax.random.normal(data_key, (BATCH, width)) / width**0.5
    shape = jax.ShapeDtypeStruct((width, width), jnp.float32)
    weight = robustlr.initialize(weight_key, _loss, shape, x, rank=RANK, where=lambda _: True, scale=RANK / width)
    return weight, _OPTIMIZER.init(weight), x


@jax.jit
def step(weight: Any, state: Any, x: jax.Array) -> tuple[Any, Any, jax.Array]:
    value, gradient = jax.value_and_grad(robustlr.factored(_loss))(weight, x)
    updates, state = _OPTIMIZER.update(gradient, state, weight)
    return optax.apply_updates(weight, updates), state, value


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--scale", choices=WIDTHS, default="cpu")
    width = WIDTHS[parser.parse_args(argv).scale]
    began, losses = time.perf_counter(), []
    weight, state, x = start(width)
    for _ in range(STEPS):
        weight, state, value = step(weight, state, x)
        losses.append(float(value))
    print(
        f"{width:,} x {width:,} at rank {RANK}: loss {losses[0]:.3f} to {losses[-1]:.3f} in {STEPS} steps and "
        f"{time.perf_counter() - began:.0f} s; peak memory {(peak_device_bytes() or peak_host_bytes()) / 1e9:.2f} GB, "
        f"where the dense kernel alone would take {4 * width**2 / 1e9:.2f} GB."
    )


if __name__ == "__main__":
    main()

"""Explicit Runge-Kutta methods on an even grid."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from robustlr._tree import PyTree

Field = Callable[[jax.Array, PyTree], PyTree]


class Tableau(NamedTuple):
    """A Runge-Kutta method in which stage i follows the previous stage's slope for the share `nodes[i]` of a step."""

    nodes: tuple[float, ...]
    weights: tuple[float, ...]


TABLEAUX = {
    "euler": Tableau((0,), (1,)),
    "midpoint": Tableau((0, 1 / 2), (0, 1)),
    "rk4": Tableau((0, 1 / 2, 1 / 2, 1), (1 / 6, 1 / 3, 1 / 3, 1 / 6)),
}


def integrate(field: Field, start: jax.Array, end: jax.Array, x: PyTree, tableau: Tableau, steps: int) -> PyTree:
    size = (end - start) / steps

    def step(x: PyTree, t: jax.Array) -> tuple[PyTree, None]:
        after, slope = x, None
        for node, weight in zip(*tableau, strict=True):
            slope = field(t + node * size, optax.tree.add_scale(x, node * size, slope) if node else x)
            after = optax.tree.add_scale(after, weight * size, slope) if weight else after
        return after, None

    if steps == 1:
        return step(x, start)[0]
    return jax.lax.scan(step, x, start + size * jnp.arange(steps, dtype=start.dtype))[0]

"""What passes between the server and its clients, and what both kinds of federation do with it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from robustlr._checks import check_integer
from robustlr._tree import PyTree, varying_with
from robustlr.privacy import ExampleLoss
from robustlr.weights import Leaves, combine

Gradient = Callable[[jax.Array, ExampleLoss, Leaves], tuple[Leaves, Any]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Message:
    """The server's whole state, which it sends to the clients. With the common start, it gives the model.

    Attributes:
        arrays: By path.
        round: The rounds that are complete.
        phase: Which of the method's requests this is, such as to train B or A.
        velocity: With momentum, each trained array's last step. Clients do not need it.
    """

    arrays: Leaves
    round: jax.Array
    phase: int = dataclasses.field(default=0, metadata={"static": True})
    velocity: Leaves = dataclasses.field(default_factory=dict)


def restricted(loss_fn: ExampleLoss, params: PyTree) -> ExampleLoss:
    """`loss_fn` as a function of some of the leaves of `params`."""
    return lambda trained, example, key: loss_fn(combine(params, trained), example, key)


def descend(
    key: jax.Array,
    gradient: Callable[[jax.Array, Leaves], tuple[Leaves, Any]],
    trained: Leaves,
    optimizer: optax.GradientTransformation,
    steps: int,
) -> tuple[Leaves, Any]:
    """Local steps from a fresh optimizer state, and their stacked figures. One that is not finite changes nothing."""
    check_integer("steps", steps)

    def step(carry: Any, key: jax.Array) -> tuple[Any, Any]:
        trained, state = carry
        grads, info = gradient(key, trained)
        updates, state = optimizer.update(optax.tree.cast_like(grads, trained), state, trained)
        finite = jnp.isfinite(optax.tree.norm(grads))
        return optax.tree.where(finite, (optax.apply_updates(trained, updates), state), carry), info

    first = varying_with((trained, optimizer.init(trained)), jax.random.key_data(key))
    (trained, _), infos = jax.lax.scan(step, first, jax.random.split(key, steps))
    return trained, infos

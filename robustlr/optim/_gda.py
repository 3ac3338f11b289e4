"""Gradient descent-ascent, the first-order counterpart of GTSONO."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from robustlr._checks import Scalar, check_trainable
from robustlr._tree import PyTree, named_leaves, replace_leaves
from robustlr.optim._blocks import Mask, masked_paths
from robustlr.optim._game import check_players_in_step, check_rate, check_regularization, rate_at

GDA_DEFAULTS = {"r_u": 9e-4, "r_v": 1.0}


class GDAState(NamedTuple):
    """The steps so far, and v for the path of each parameter that has one."""

    count: jax.Array  # type: ignore[assignment]
    adversary: dict[str, jax.Array]


def gda(
    learning_rate: optax.ScalarOrSchedule,
    *,
    r_u: Scalar = GDA_DEFAULTS["r_u"],
    r_v: Scalar = GDA_DEFAULTS["r_v"],
    mask: Mask = None,
) -> optax.GradientTransformation:
    """Simultaneous gradient steps in the game of `gtsono`: down in u, and up in v.

    The parameters hold w = u + v. For w this is SGD with the momentum 1 - learning_rate (r_u + r_v) and the rate
    learning_rate^2 (r_v - r_u), so it needs a far larger `r_v` than `gtsono` does. It comes last in a chain:
    what would change its updates is refused.

    Args:
        learning_rate: A number or a schedule, for both players.
        r_u, r_v: Each player's regularisation. The adversary's must be the larger.
        mask: The parameters that get an adversary, as in Optax; by default all. The others only descend.
    """
    check_rate(learning_rate)
    check_regularization(r_u, r_v)

    def init(params: PyTree) -> GDAState:
        check_trainable(params)
        leaves = named_leaves(params)
        adversary = {path: jnp.zeros_like(leaves[path]) for path in masked_paths(mask, params, leaves)}
        return GDAState(jnp.zeros((), jnp.int32), adversary)

    def update(grads: PyTree, state: GDAState, params: PyTree = None) -> tuple[PyTree, GDAState]:
        if params is None:
            raise ValueError("gda needs the parameters: call update(grads, state, params).")
        rate, weights = rate_at(learning_rate, state.count), named_leaves(params)
        check_players_in_step("gda", state.adversary)
        updates, adversary = {}, {}
        for path, gradient in named_leaves(grads).items():
            w, v = weights[path], state.adversary.get(path)
            if v is not None and v.shape != w.shape:
                raise ValueError(f"state was made for the shape {v.shape} at {path!r}, got {w.shape}. Call init again.")
            if v is None:
                direction = gradient + r_u * w
            else:
                direction = r_u * (w - v) + r_v * v  # The loss's gradient cancels between the players.
                adversary[path] = v + (rate * (gradient - r_v * v)).astype(v.dtype)
            updates[path] = (-rate * direction).astype(gradient.dtype)
        return replace_leaves(grads, updates), GDAState(optax.safe_increment(state.count), adversary)

    return optax.GradientTransformation(init, update)

"""Gradient descent-ascent, the first-order counterpart of GTSONO."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from robustlr._checks import Scalar, check_trainable
from robustlr._tree import PyTree, named_leaves, replace_leaves
from robustlr.optim._game import check_players_in_step, check_rate, check_regularization, rate_at
from robustlr.optim._layer_matrices import Mask, masked_paths

GDA_DEFAULTS = {"r_u": 9e-4, "r_v": 1.0}


class GDAState(NamedTuple):
    """The state of `gda`.

    Attributes:
        count: The steps so far.
        adversary: v, by the path of each parameter that has an adversary.
    """

    count: jax.Array  # type: ignore[assignment]
    adversary: dict[str, jax.Array]


def gda(
    learning_rate: optax.ScalarOrSchedule,
    *,
    r_u: Scalar = GDA_DEFAULTS["r_u"],
    r_v: Scalar = GDA_DEFAULTS["r_v"],
    mask: Mask = None,
) -> optax.GradientTransformation:
    """Gradient descent-ascent in the game of `gtsono`: simultaneous steps, down in u and up in v.

    With the gradient g and the rate h, u moves by -h (g + r_u u) and v by h (g - r_v v). The parameters hold w = u + v.
    For w this is SGD with the momentum 1 - h (r_u + r_v) and the rate h^2 (r_v - r_u), so it needs a far larger `r_v`
    than `gtsono` does. Put it last in a chain: a later transform that changes its updates is refused.

    Args:
        learning_rate: A number or a schedule, for both players.
        r_u: The regularisation of the weights u.
        r_v: That of the adversary v. It must be the larger.
        mask: The parameters that get an adversary, as in Optax; by default all. The others only descend.

    Examples:
        >>> params, grads, optimizer = jnp.zeros(1), jnp.ones(1), robustlr.optim.gda(0.1, r_u=0.0, r_v=1.0)
        >>> _, state = optimizer.update(grads, optimizer.init(params), params)  # The first steps cancel.
        >>> print(np.array(optimizer.update(grads, state, params)[0]).round(3))
        [-0.01]

    References:
        Theodoropoulos, Liu, Chen, Saravanos and Theodorou, "A Robust Differential Neural ODE Optimizer", ICLR 2024. The
        update is our reconstruction.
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

"""Momentum SGD on dense kernels that stay orthonormal."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from robustlr._checks import Scalar, check_choice, check_number, check_trainable
from robustlr._linalg import orthonormalize, precise, svd, widen
from robustlr._tree import PyTree, named_leaves, replace_leaves
from robustlr.optim._chain_check import check_applied_whole
from robustlr.optim._game import check_rate, rate_at
from robustlr.optim._layer_matrices import Mask, masked_paths
from robustlr.optim._preconditions import check_state_shapes
from robustlr.optim._state import MomentumState
from robustlr.weights import is_structured

_ITERATIONS = 4
_CLEAN_EVERY = 100  # Steps between the projections that undo the Cayley iteration's drift.


def stiefel(
    learning_rate: optax.ScalarOrSchedule, *, momentum: Scalar = 0.9, retraction: str = "cayley", mask: Mask = None
) -> optax.GradientTransformation:
    """Cayley SGD or projected SGD: momentum SGD that keeps dense kernels orthonormal.

    Each kernel X, unfolded by output channel, keeps X^T X = I, or X X^T = I if it is wide. The first step begins from
    the nearest such matrix. Other parameters take plain momentum SGD. Put it last in a chain: a later transform that
    changes its updates is refused.

    Args:
        learning_rate: A number or a schedule. A kernel's rate is capped, so that the iteration converges.
        momentum: For all parameters. CondLR's code never stores the kernels' momentum, which is as if it were 0.
        retraction: `"cayley"`, or `"qr"` for projected SGD.
        mask: The kernels to hold orthonormal, as in Optax; by default all arrays of two axes or more.

    Examples:
        >>> kernel, optimizer = 2 * jnp.eye(3, 2), robustlr.optim.stiefel(0.01)
        >>> kernel += jax.jit(optimizer.update)(jnp.ones((3, 2)), optimizer.init(kernel), kernel)[0]
        >>> bool(jnp.allclose(kernel.T @ kernel, jnp.eye(2), atol=1e-3))
        True

    References:
        Li, Li and Todorovic, "Efficient Riemannian Optimization on the Stiefel Manifold via the Cayley Transform",
        2020. We follow the versions in the code of CondLR; see `condlr`.
    """
    check_rate(learning_rate)
    check_number("momentum", momentum, below=1)
    check_choice("retraction", retraction, ("cayley", "qr"))

    def init(params: PyTree) -> MomentumState:
        check_trainable(params)
        plain = named_leaves(params, is_structured)
        if parts := [path for path in masked_paths(mask, params, named_leaves(params)) if path not in plain]:
            raise ValueError(
                f"stiefel is for dense kernels, but {parts[0]!r} is part of a factorised or adapted one. "
                "Leave it out with mask, or train it with optim.dlrt or optim.condlr."
            )
        return MomentumState(jnp.zeros((), jnp.int32), optax.tree.zeros_like(params))

    def update(grads: PyTree, state: MomentumState, params: PyTree = None) -> tuple[PyTree, MomentumState]:
        if params is None:
            raise ValueError("stiefel needs the parameters: call update(grads, state, params).")
        check_state_shapes(state.trace, params)
        rate, trace = rate_at(learning_rate, state.count), optax.tree.add_scale(grads, momentum, state.trace)
        step = functools.partial(_step, rate=rate, cleans=state.count % _CLEAN_EVERY == 0, retraction=retraction)
        leaves, directions, updates = named_leaves(params), named_leaves(trace), {}
        for path in masked_paths(mask, params, leaves):
            if leaves[path].ndim > 1:
                moved, directions[path] = step(leaves[path], directions[path])
                updates[path] = moved - leaves[path]
        check_applied_whole(
            "stiefel",
            updates,
            because="The kernels would not stay orthonormal.",
            remedy="Put clipping and decay before it, and give a schedule as its learning_rate.",
        )
        after = MomentumState(optax.safe_increment(state.count), replace_leaves(trace, directions))
        return replace_leaves(optax.tree.scale(-rate, trace), updates), after

    return optax.GradientTransformation(init, update)


@precise
def _step(kernel: jax.Array, direction: jax.Array, rate: Any, cleans: jax.Array, retraction: str) -> list[jax.Array]:
    """The new kernel, and the part of the direction that is tangent to the manifold."""
    X, M = (widen(array).reshape(-1, kernel.shape[-1]) for array in (kernel, -direction))
    if wide := len(X) < X.shape[1]:
        X, M = X.T, M.T
    X = jax.lax.cond(cleans, _nearest_orthonormal, lambda X: X, X)
    P = M - X @ (X.T @ M) / 2
    H = P @ X.T
    h = jnp.minimum(rate, 1 / (jnp.abs(H - H.T).sum(0).max() + 1e-8))

    def skew(Y: jax.Array) -> jax.Array:
        return P @ (X.T @ Y) - X @ (P.T @ Y)

    tangent = skew(X)
    if retraction == "qr":
        Y = orthonormalize(X + h * tangent)
    else:
        Y = X + h * M
        for _ in range(_ITERATIONS):
            Y = X + h / 2 * (tangent + skew(Y))
    return [(matrix.T if wide else matrix).reshape(kernel.shape).astype(kernel.dtype) for matrix in (Y, -tangent)]


def _nearest_orthonormal(X: jax.Array) -> jax.Array:
    left, _, right_t = svd(X)
    return left @ right_t

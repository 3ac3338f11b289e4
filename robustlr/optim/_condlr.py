"""CondLR: training at a fixed rank, with the singular values held in a band."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from robustlr._checks import Scalar, check_number, is_concrete
from robustlr._linalg import orthonormalize, precise, svd
from robustlr._tree import PyTree, by_layer, replace_leaves
from robustlr.optim._chain_check import check_applied_whole
from robustlr.optim._game import check_rate, rate_at
from robustlr.optim._preconditions import check_params, check_state_shapes, trained_factors
from robustlr.optim._state import MomentumState
from robustlr.weights import Factors, active_ranks, factors_in, is_structured


def condlr(
    learning_rate: optax.ScalarOrSchedule, *, momentum: Scalar = 0.45, band: Scalar = 0.5
) -> optax.GradientTransformation:
    """CondLR: momentum SGD at a fixed rank that keeps every core's condition number within 1 + `band`.

    Each basis steps at right angles to itself and is made orthonormal again. The core's singular values are then
    clamped to within m band / (2 + band) of their mean m. Put it last in a chain: a later transform that changes its
    updates is refused.

    Args:
        learning_rate: A number or a schedule.
        momentum: For all parameters.
        band: The paper's tau. A plain 0 takes its variant in which each core is a multiple of an orthogonal matrix.

    Examples:
        >>> weight = robustlr.LowRank(jnp.eye(2), jnp.diag(jnp.array([4.0, 1.0])), jnp.eye(2))
        >>> optimizer = robustlr.optim.condlr(0.1, band=0.5)
        >>> updates, _ = jax.jit(optimizer.update)(optax.tree.zeros_like(weight), optimizer.init(weight), weight)
        >>> print(np.diag(optax.apply_updates(weight, updates).S).round(2))
        [3. 2.]

    References:
        Savostianova et al., "Robust low-rank training via approximate orthonormal constraints", NeurIPS 2023. We follow
        the authors' code. It flattens a convolution to a matrix; we keep its two bases, and unfold its core by output
        channel.
    """
    check_rate(learning_rate)
    check_number("momentum", momentum, below=1)
    check_number("band", band)

    def init(params: PyTree) -> MomentumState:
        for path, weight in by_layer(check_params(params, ())).items():
            if is_concrete(ranks := active_ranks(weight)) and tuple(ranks.tolist()) != weight.S.shape[-2:]:
                raise ValueError(f"condlr has a fixed rank, but {path!r} has spare columns. Pass capacity=rank.")
        return MomentumState(jnp.zeros((), jnp.int32), optax.tree.zeros_like(params))

    def update(grads: PyTree, state: MomentumState, params: PyTree = None) -> tuple[PyTree, MomentumState]:
        if params is None:
            raise ValueError("condlr needs the parameters: call update(grads, state, params).")
        weights = trained_factors(params)
        check_state_shapes(state.trace, params)
        check_applied_whole(
            "condlr",
            weights,
            because="The bases would not stay orthonormal, nor the cores within their band.",
            remedy="Put clipping and decay before it, and give a schedule as its learning_rate.",
        )
        rate, trace = rate_at(learning_rate, state.count), optax.tree.add_scale(grads, momentum, state.trace)
        directions, updates = factors_in(trace), {}
        for path, weight in by_layer(weights).items():
            moved, directions[path] = _step(weight, directions[path], rate, band)
            updates[path] = jax.tree.map(jnp.subtract, moved, weight)
        after = MomentumState(optax.safe_increment(state.count), replace_leaves(trace, directions, is_structured))
        return replace_leaves(optax.tree.scale(-rate, trace), updates, is_structured), after

    return optax.GradientTransformation(init, update)


@precise
def _step(weight: Factors, direction: Factors, rate: Any, band: Scalar) -> tuple[Factors, Factors]:
    """The new weight, and the direction that it took."""
    orthogonal, columns = is_concrete(band) and band == 0, weight.S.shape[-1]
    values = jnp.linalg.svdvals(weight.S.reshape(-1, columns))
    values = jnp.where(values[0] > 0, values, 1)
    scale = 1 / jnp.mean(values**2) if orthogonal else (values[-1] / values[0]) ** 2
    dU, dV = (scale * (d - basis @ (basis.T @ d)) for basis, d in ((weight.U, direction.U), (weight.V, direction.V)))

    core = (weight.S - rate * direction.S).reshape(-1, columns)
    if orthogonal:
        rotation = orthonormalize(core) if len(core) >= columns else orthonormalize(core.T).T
        core = jnp.linalg.norm(core) / len(values) ** 0.5 * rotation
    else:
        left, values, right_t = svd(core)
        mean, slack = values.mean(), band / (2 + band)
        core = (left * jnp.clip(values, (1 - slack) * mean, (1 + slack) * mean)) @ right_t
    U, V = orthonormalize(weight.U - rate * dU), orthonormalize(weight.V - rate * dV)
    moved = dataclasses.replace(weight, U=U, S=core.reshape(weight.S.shape), V=V)
    return moved, dataclasses.replace(direction, U=dU, V=dV)

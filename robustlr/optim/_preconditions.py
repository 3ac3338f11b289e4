"""What `dlrt` and its baselines require of their options, parameters and state."""

from collections.abc import Collection

import jax
import jax.numpy as jnp

from robustlr._checks import check_integer, check_trainable, is_concrete
from robustlr._linalg import precise
from robustlr._sharding import inner
from robustlr._tree import PyTree, one_layer, over_layers, stored_leaves
from robustlr.optim import _moments
from robustlr.optim._state import DLRTState, Limits, Weights
from robustlr.weights import LowRank, count_parameters, is_structured, layout_of, stored_factors


def check_rank_bounds(min_rank: int | None, max_rank: int | None) -> None:
    for name, value in (("min_rank", min_rank), ("max_rank", max_rank)):
        if value is not None:
            check_integer(name, value)
    if min_rank is not None and max_rank is not None and is_concrete(min_rank, max_rank) and min_rank > max_rank:
        raise ValueError(f"min_rank must be at most max_rank, got {min_rank} and {max_rank}.")


def trained_factors(params: PyTree) -> Weights:
    """The factorised weights, but for those whose arrays `optax.masked` or `optax.partition` has taken out.

    A joined stack is one of them.
    """
    weights = {path: weight for path, weight in stored_factors(params).items() if jax.tree.leaves(weight)}
    for path, weight in weights.items():
        if len(jax.tree.leaves(weight)) < 3:
            raise ValueError(f"A mask or a label separates the factors of {path!r}. Give U, S and V the same one.")
    return weights


def check_params(params: PyTree, also_regularize: Collection[str]) -> Weights:
    check_trainable(params)
    weights = trained_factors(params)
    if not weights:
        raise ValueError(
            "params has no LowRank or Tucker weight. Call robustlr.factorize or initialize first. "
            "An optimizer inside dlrt sees only cores, so it cannot be another dlrt or a condlr."
        )
    for path, weight in weights.items():
        layout = layout_of(one_layer(path, weight))
        rows, columns = weight.S.shape[-2:]
        if rows > layout.n_in or columns > layout.n_out or (isinstance(weight, LowRank) and rows != columns):
            raise ValueError(
                f"{path!r} needs bases no wider than tall, and a square core if it is a matrix; "
                f"got U {weight.U.shape} and V {weight.V.shape}."
            )
        if any(jnp.finfo(factor.dtype).bits < 32 for factor in jax.tree.leaves(weight)):
            raise TypeError(
                f"The factors of {path!r} must be float32 or wider, got {weight.S.dtype}. "
                "For mixed precision use factored(..., compute_dtype=...)."
            )
    for path, error in basis_errors(weights).items():
        if is_concrete(error) and error > 0.01:
            raise ValueError(
                f"The bases of {path!r} must have orthonormal columns, got an error of {error:.2g}. "
                "Factorise robustlr.densify(params) again."
            )
    leaves = stored_leaves(params, is_structured)
    kernels = sorted(path for path, leaf in leaves.items() if not is_structured(leaf) and jnp.ndim(leaf) > 1)
    if isinstance(also_regularize, str) or not set(also_regularize) <= set(kernels):
        raise ValueError(f"also_regularize must list paths of dense kernels, from {kernels}; got {also_regularize!r}.")
    return weights


@jax.jit
@precise
def basis_errors(weights: Weights) -> dict[str, jax.Array]:
    def error(basis: jax.Array) -> jax.Array:
        return jnp.abs(inner(basis, basis) - jnp.eye(basis.shape[1])).max()

    return {path: jnp.maximum(*(over_layers(error, path)(b).max() for b in (w.U, w.V))) for path, w in weights.items()}


def check_reachable(weights: Weights, limits: dict[str, Limits], budget: jax.Array | None) -> None:
    if budget is None or not is_concrete(budget, limits):
        return
    least = sum(
        count_parameters(layout_of(one_layer(path, weight)), *ranks)
        for path, weight in weights.items()
        for ranks in limits[path].min_rank.reshape(-1, 2).tolist()
    )
    if least > float(budget):
        raise ValueError(
            f"compression is out of reach: even at min_rank the model is {least - int(budget):,} "
            "parameters too large. Ask for less, or factorise more kernels."
        )


def check_state_shapes(kept: PyTree, expected: PyTree) -> None:
    """Refuses statistics that were made for parameters of other shapes, which might broadcast silently."""
    found, needed = ({path: jnp.shape(x) for path, x in stored_leaves(tree).items()} for tree in (kept, expected))
    for path in sorted(found.keys() & needed.keys()):
        if found[path] != needed[path]:
            raise ValueError(
                f"state was made for other parameters: at {path!r} it has the shape {found[path]}, where these need "
                f"{needed[path]}. Call init again, or go on with both results of resize."
            )


def check_state_fits(weights: Weights, state: DLRTState) -> None:
    """Refuses a state that was made for other parameters. With a capacity of 1 it would broadcast silently."""
    if set(weights) != set(state.ranks):
        raise ValueError(f"state was made for the weights {sorted(state.ranks)}, got {sorted(weights)}.")
    if jnp.ndim(state.phase):
        raise ValueError("state has a leading device axis. Take one replica: jax.tree.map(lambda x: x[0], ...).")

    def check(path: str, order: int, moment: jax.Array) -> None:
        if order and path in weights and moment.shape != weights[path].S.shape:
            raise ValueError(
                f"state was made for a core of shape {moment.shape} at {path!r}, got {weights[path].S.shape}. "
                "The result of compact is for inference; to go on training, use both results of resize."
            )

    _moments.map_moments(check, state.inner_state)

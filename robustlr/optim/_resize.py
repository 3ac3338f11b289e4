"""Changes the shapes of trained weights to suit their ranks. These functions do not run under `jit`."""

import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from robustlr._checks import check_number, is_concrete
from robustlr._compile import jit
from robustlr._linalg import fit_to
from robustlr._tree import PyTree, layer_paths, over_layers, path_name, replace_leaves
from robustlr.optim._basis import reorthonormalize
from robustlr.optim._dlrt import truncate
from robustlr.optim._moments import RULES, map_moments
from robustlr.optim._preconditions import basis_errors, check_state_fits
from robustlr.optim._state import DLRTState, UnalignedState, find_states, is_dlrt_state, ranks
from robustlr.weights import (
    Factors,
    Ranks,
    active_ranks,
    apart,
    factors_in,
    is_structured,
    stored_factors,
    with_capacity,
)

_truncate = jit(truncate, light=True)
_ROUNDING = 1e-4  # A basis within this error of orthonormal differs from it only by rounding.


def compact(params: PyTree, state: optax.OptState | None = None) -> PyTree:
    """The parameters for inference: truncated, and stored at exactly their ranks.

    It may be called at any step of a cycle, and leaves `params` and `state` fit for more training. It changes
    shapes, so it does not run under `jit`.

    Args:
        params: The parameters that `dlrt` trains, or an average of them over steps. The kernels that they stand for
            are truncated, even if their bases are not orthonormal.
        state: The state of `dlrt`, or of any transform that wraps it. Without one nothing is truncated: only the
            spare capacity goes, and the model computes the same.

    Returns:
        `params` with every capacity equal to its rank.

    Examples:
        >>> params = {"kernel": robustlr.LowRank(jnp.eye(4), jnp.diag(jnp.array([3, 2, 0.01, 0.01])), jnp.eye(4))}
        >>> state = robustlr.optim.dlrt(optax.sgd(0.1), tolerance=0.1).init(params)
        >>> robustlr.optim.compact(params, state)["kernel"].U.shape
        (4, 2)
    """
    _check_concrete("compact", params, state)
    if state is None:
        params = apart(params)
        return _reshape(params, {path: tuple(active_ranks(w).tolist()) for path, w in factors_in(params).items()})
    params, state = end_cycle(params, state)
    return _reshape(apart(params), {path: tuple(pair.tolist()) for path, pair in jax.device_get(ranks(state)).items()})


def resize(
    params: PyTree,
    state: optax.OptState,
    *,
    headroom: float = 2.0,
    transform: optax.GradientTransformation | None = None,
) -> tuple[PyTree, optax.OptState]:
    """Ends the cycle and fits each capacity to its rank, so that further training costs less.

    A step's cost follows the capacities, not the ranks. Call this now and then, between epochs say: it
    changes shapes, so it does not run under `jit`, and the next step compiles again.

    Args:
        params: The parameters that `dlrt` trains.
        state: The state of `dlrt`, or of any transform that wraps it.
        headroom: The new capacity as a multiple of the rank, up to the capacity at `init`. At 1 the bases
            can no longer move. Scanned layers that share their arrays take the largest among them.
        transform: The optimizer that made `state`. Only `moments="reset"` needs it; all of the inner
            optimizer's arrays then start afresh, and its step counts go on.

    Returns:
        Parameters and state to go on training with.

    Examples:
        >>> params = {"kernel": robustlr.LowRank(jnp.eye(4), jnp.diag(jnp.array([3, 2, 0.01, 0.01])), jnp.eye(4))}
        >>> state = robustlr.optim.dlrt(optax.sgd(0.1), tolerance=0.1).init(params)
        >>> params, state = robustlr.optim.resize(params, state, headroom=1.5)
        >>> params["kernel"].U.shape, robustlr.optim.ranks(state)["kernel"].tolist()
        ((4, 3), [2, 2])
    """
    check_number("headroom", headroom, low=1)
    _check_concrete("resize", params, state)
    resets = [RULES[int(found.moments[...])] == "reset" for found in find_states(state)]
    if any(resets) and transform is None:
        raise ValueError("With moments='reset', resize needs the optimizer, as transform=, to build the new state.")
    params, state = end_cycle(params, state)
    columns = capacities(state, headroom=headroom)
    before, params = factors_in(params), _reshape(params, columns)
    fresh = iter(find_states(transform.init(params)) if transform and any(resets) else find_states(state))

    def fit_moment(path: str, order: int, moment: Any) -> Any:
        if path not in columns:
            return moment
        if order == 0:
            return moment.resized(before[path].S.shape, columns[path])
        return _fit(moment, (*moment.shape[:-2], *columns[path]))

    def fit(path: jax.tree_util.KeyPath, node: Any) -> Any:
        if isinstance(node, Factors):
            return _fit_copy(path_name(path), node, stored_factors(params), columns)
        if not is_dlrt_state(node):
            return node
        restarted = next(fresh).inner_state
        if RULES[int(node.moments[...])] != "reset":
            return node._replace(inner_state=map_moments(fit_moment, node.inner_state))
        inner = jax.tree.map(lambda old, new: new if jnp.ndim(new) else old, node.inner_state, restarted)
        return node._replace(inner_state=inner)

    return params, jax.tree.map_with_path(fit, state, is_leaf=lambda x: is_dlrt_state(x) or is_structured(x))


def end_cycle(params: PyTree, state: optax.OptState) -> tuple[PyTree, optax.OptState]:
    """Truncates now, at unchanged shapes, so that the next call of the optimizer begins a cycle."""
    find_states(state)
    weights = stored_factors(params)

    def end(node: Any) -> Any:
        if not is_dlrt_state(node):
            return node
        own = {path: w for path, w in weights.items() if path in node.ranks}
        check_state_fits(own, bare := _unboxed(node))
        # Averaging parameters or scaling updates leaves bases that are not orthonormal, and the core's singular values
        # then differ from the kernel's. Aligned factors are meant to be averaged, so they are always orthonormalised
        # again. Unaligned ones are only if their error is more than rounding.
        skewed = list(own)
        if isinstance(node, UnalignedState):
            skewed = [path for path, error in jax.device_get(basis_errors(own)).items() if error > _ROUNDING]
        own |= {path: over_layers(reorthonormalize, path)(own[path]) for path in skewed}
        truncated, bare = _truncate(own, bare)
        weights.update(truncated)
        return jax.tree.unflatten(jax.tree.structure(node), jax.tree.leaves(bare))

    state = jax.tree.map(end, state, is_leaf=is_dlrt_state)
    return replace_leaves(params, weights, is_structured), state


def capacities(state: optax.OptState, *, headroom: float) -> dict[str, Ranks]:
    """By path. A joined stack's are there under its own path, and under those of its layers."""
    columns: dict[str, Ranks] = {}
    for found in map(_unboxed, find_states(state)):
        for path, pairs in jax.device_get(found.ranks).items():
            fitted = np.minimum(np.ceil(headroom * pairs), np.asarray(found.limits[path].max_capacity))
            rows, cols = fitted.reshape(-1, 2).max(0).astype(int).tolist()
            columns |= dict.fromkeys([path, *layer_paths(path, pairs)], (rows, cols))
    return columns


def _unboxed(state: DLRTState) -> DLRTState:
    """`state` without the variables that `nnx.Optimizer` puts around its own fields."""

    def unbox(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: unbox(value) for key, value in node.items()}
        if isinstance(node, tuple):
            return type(node)(*map(unbox, node))
        return None if node is None else jax.tree.leaves(node)[0]

    return unbox(state._replace(inner_state=None))._replace(inner_state=state.inner_state)


def _fit_copy(place: str, copy: Factors, weights: dict[str, Factors], resized: Collection[str]) -> Factors:
    """What another transform keeps of a weight, such as its average or a sum of its gradients, at the new capacity."""
    owner = max((path for path in weights if f"/{place}".endswith(f"/{path}") or not path), key=len, default=None)
    if owner is None or owner not in resized or not jax.tree.leaves(copy):
        return copy
    if "acc_grads" in place.split("/"):  # MultiSteps summed these gradients in the old bases, so they are dropped.
        return jax.tree.map(jnp.zeros_like, weights[owner])
    return jax.tree.map(lambda kept, factor: _fit(kept, factor.shape), copy, weights[owner])


def _fit(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return x if x.shape == shape else fit_to(x, shape)


def _reshape(params: PyTree, columns: dict[str, Ranks]) -> PyTree:
    def resized(path: str, weight: Factors) -> Factors:
        return over_layers(functools.partial(with_capacity, capacity=columns[path]), path)(weight)

    weights = {path: weight for path, weight in stored_factors(params).items() if path in columns}
    return replace_leaves(params, jit(lambda ws: {p: resized(p, w) for p, w in ws.items()})(weights), is_structured)


def _check_concrete(name: str, params: PyTree, state: optax.OptState) -> None:
    if not is_concrete(params, state):
        raise TypeError(f"{name} changes shapes, so it needs concrete arrays. Call it outside jit.")

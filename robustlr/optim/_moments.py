"""Carries an Optax optimizer's per-entry statistics of the cores through a change of basis."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from robustlr._linalg import project
from robustlr._tree import PyTree, named_leaves, path_name, replace_leaves
from robustlr.optim._basis import Rotation, mask
from robustlr.optim._eigenbasis import LayerState
from robustlr.optim._gda import GDAState
from robustlr.optim._second_order import KroneckerState

RULES = ("transport", "transport-roots", "reset")

# For each Optax state, the fields that have an entry for each parameter, and their order: 1 for an average of
# gradients, 2 for an average of their squares, and 0 for a `LayerState`, which rotates itself.
_ORDERS: dict[type, dict[str, int]] = {
    optax.EmaState: {"ema": 1},
    optax.ScaleByAdaDeltaState: {"e_g": 2, "e_x": 2},
    optax.ScaleByAdamState: {"mu": 1, "nu": 2},
    optax.ScaleByAmsgradState: {"mu": 1, "nu": 2, "nu_max": 2},
    optax.ScaleByBeliefState: {"mu": 1, "nu": 2},
    optax.ScaleByLionState: {"mu": 1},
    optax.ScaleByRmsState: {"nu": 2},
    optax.ScaleByRssState: {"sum_of_squares": 2},
    optax.TraceState: {"trace": 1},
    optax.contrib.MuonState: {"mu": 1},
    GDAState: {"adversary": 1},
    KroneckerState: {"layers": 0},
}


def map_moments(fn: Callable[[str, int, Any], Any], state: optax.OptState) -> optax.OptState:
    """Applies `fn(path, order, moment)` to each moment of each parameter in the states that we know."""

    def over_field(tree: PyTree, order: int) -> PyTree:
        return jax.tree.map_with_path(
            lambda path, moment: fn(path_name(path), order, moment), tree, is_leaf=lambda x: isinstance(x, LayerState)
        )

    def over_state(node: Any) -> Any:
        orders = _ORDERS.get(type(node), {})
        fields = {name: over_field(getattr(node, name), order) for name, order in orders.items()}
        return node._replace(**fields) if fields else node

    return jax.tree.map(over_state, state, is_leaf=lambda node: type(node) in _ORDERS)


def transport(state: optax.OptState, rotations: dict[str, Rotation], rule: jax.Array) -> optax.OptState:
    """Rotates first moments like the core, and second moments by the squared rotations.

    The authors' code rotates the roots of second moments instead ("transport-roots"). Those can cancel to
    zero under a first moment that does not, which makes Adam take huge steps.
    """

    def carry(path: str, order: int, moment: Any) -> Any:
        if path not in rotations:
            return moment
        if order == 0:
            return moment.following(rotations[path])
        return _carry(moment, rotations[path], rule == RULES.index("transport-roots"), order)

    return map_moments(carry, state)


@jax.jit(static_argnums=3)
def _carry(moment: jax.Array, rotation: Rotation, roots: jax.Array, order: int) -> jax.Array:
    left, right, ranks = rotation
    if order == 1:
        moved = project(moment, left, right)
    else:
        moved = project(
            jnp.where(roots, jnp.sqrt(moment), moment),
            jnp.where(roots, left, left**2),
            jnp.where(roots, right, right**2),
        )
        moved = jnp.where(roots, moved**2, moved)
    return mask(moved, ranks).astype(moment.dtype)


def reset(
    inner: optax.GradientTransformation, state: optax.OptState, params: PyTree, cores: list[str], now: jax.Array
) -> optax.OptState:
    """Where `now` holds, starts afresh whatever `state` keeps about the cores. Step counts go on."""
    leaves, treedef = jax.tree.flatten(state)
    fresh = jax.tree.leaves(inner.init(params))
    tied, _ = _probe(inner, params, cores)
    triples = zip(leaves, fresh, tied, strict=True)
    return jax.tree.unflatten(treedef, [jnp.where(now, new, old) if is_tied else old for old, new, is_tied in triples])


def check_transportable(inner: optax.GradientTransformation, params: PyTree, cores: list[str]) -> None:
    tied, probed = _probe(inner, params, cores)
    known = jax.tree.leaves(map_moments(lambda path, _, moment: jax.tree.map(lambda _: path in cores, moment), probed))
    for (path, _), is_tied, leaf in zip(jax.tree.leaves_with_path(probed), tied, known, strict=True):
        if is_tied and leaf is not True:
            raise ValueError(
                f"inner keeps statistics (state{jax.tree_util.keystr(path)}) that cannot follow a change of "
                f"basis. Pass moments='reset', or use an optimizer built from: "
                f"{', '.join(state.__name__ for state in _ORDERS)}."
            )


def _probe(inner: optax.GradientTransformation, params: PyTree, cores: list[str]) -> tuple[list[bool], PyTree]:
    """Which leaves of `inner`'s state describe a core: those whose shape changes when the cores' shapes do."""
    leaves = named_leaves(params)
    larger = {
        path: jax.ShapeDtypeStruct(tuple(n + 1 for n in leaves[path].shape), leaves[path].dtype) for path in cores
    }
    actual, probed = (jax.eval_shape(inner.init, tree) for tree in (params, replace_leaves(params, larger)))
    pairs = itertools.zip_longest(jax.tree.leaves(actual), jax.tree.leaves(probed))
    return [a is None or b is None or a.shape != b.shape for a, b in pairs], probed

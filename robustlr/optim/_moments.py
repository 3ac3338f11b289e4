"""Carries an Optax optimizer's per-entry statistics of the cores through a change of basis."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from robustlr._linalg import project
from robustlr._tree import PyTree, by_layer, layer_axes, paths_and_layers, replace_leaves, stored_leaves
from robustlr.optim._basis import Rotation, mask
from robustlr.optim._eigenbasis import LayerState
from robustlr.optim._gda import GDAState
from robustlr.optim._groups import in_groups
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
    return _map_fields(lambda order, moments: {path: fn(path, order, m) for path, m in moments.items()}, state)


def _map_fields(fn: Callable[[int, dict[str, Any]], dict[str, Any]], state: optax.OptState) -> optax.OptState:
    """`fn(order, moments)` gets all moments of one kind by path, and gives those that change."""

    def is_moment(node: Any) -> bool:
        return isinstance(node, LayerState)

    def over_field(tree: PyTree, order: int) -> PyTree:
        return replace_leaves(tree, fn(order, stored_leaves(tree, is_moment)), is_moment)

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

    def carry(order: int, moments: dict[str, Any]) -> dict[str, Any]:
        # The second-order optimizers and `gda` keep the layers of a joined stack apart.
        own = rotations | by_layer({path: r for path, r in rotations.items() if path not in moments})
        moments = {path: moment for path, moment in moments.items() if path in own}
        if order == 0:
            return {path: moment.following(own[path]) for path, moment in moments.items()}
        return in_groups(functools.partial(_carry, roots=roots, order=order), moments, own)

    roots = rule == RULES.index("transport-roots")
    return _map_fields(carry, state)


@jax.jit(static_argnames="order")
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
    paths = paths_and_layers({path: core for path, core in stored_leaves(params).items() if path in cores})
    known = jax.tree.leaves(map_moments(lambda path, _, moment: jax.tree.map(lambda _: path in paths, moment), probed))
    for (path, _), is_tied, leaf in zip(jax.tree.leaves_with_path(probed), tied, known, strict=True):
        if is_tied and leaf is not True:
            raise ValueError(
                f"inner keeps statistics (state{jax.tree_util.keystr(path)}) that cannot follow a change of "
                f"basis. Pass moments='reset', or use an optimizer built from: "
                f"{', '.join(state.__name__ for state in _ORDERS)}."
            )


def _probe(inner: optax.GradientTransformation, params: PyTree, cores: list[str]) -> tuple[list[bool], PyTree]:
    """Which leaves of `inner`'s state describe a core: those whose shape changes when the cores' shapes do."""

    def grown(path: str, core: jax.Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct([n + (axis >= layer_axes(path)) for axis, n in enumerate(core.shape)], core.dtype)

    larger = {path: grown(path, core) for path, core in stored_leaves(params).items() if path in cores}
    actual, probed = (jax.eval_shape(inner.init, tree) for tree in (params, replace_leaves(params, larger)))
    pairs = itertools.zip_longest(jax.tree.leaves(actual), jax.tree.leaves(probed))
    return [a is None or b is None or a.shape != b.shape for a, b in pairs], probed

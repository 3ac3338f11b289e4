"""Keeps an optimizer from taking the cores of a joined stack for one kernel with another axis."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from robustlr._tree import PyTree, layer_axes, named_leaves, path_name, replace_leaves, stored_leaves
from robustlr.weights import apart


def layerwise(inner: optax.GradientTransformationExtraArgs) -> optax.GradientTransformationExtraArgs:
    """`inner`, which gets each layer by itself if its statistics would be others for the stack, as Muon's would."""

    def statistics(params: PyTree) -> dict[str, Any]:
        return {path: x.shape for path, x in named_leaves(jax.eval_shape(inner.init, params)).items()}

    def needs_layers(params: PyTree) -> bool:
        if not any(map(layer_axes, stored_leaves(params))):
            return False
        together = statistics(shapes := jax.tree.map_with_path(_of_two_layers, params))
        try:
            return together != statistics(apart(shapes))
        except ValueError:  # It has a mask in the structure of the joined stack.
            return False

    def init(params: PyTree) -> optax.OptState:
        return inner.init(apart(params) if needs_layers(params) else params)

    def update(
        grads: PyTree, state: optax.OptState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, optax.OptState]:
        if not needs_layers(params):
            return inner.update(grads, state, params, **extra)
        updates, state = inner.update(apart(grads), state, apart(params), **extra)
        return replace_leaves(grads, named_leaves(updates)), state

    return optax.GradientTransformationExtraArgs(init, update)


def _of_two_layers(path: jax.tree_util.KeyPath, x: Any) -> jax.ShapeDtypeStruct:
    axes = layer_axes(path_name(path))
    return jax.ShapeDtypeStruct([min(n, 2) if i < axes else n for i, n in enumerate(jnp.shape(x))], jnp.result_type(x))

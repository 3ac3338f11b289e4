"""Adversaries on the weights: the one that a game's state holds, and one that is solved afresh on each batch."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from robustlr._checks import Scalar, check_number
from robustlr._linalg import widen
from robustlr._tree import PyTree, named_leaves, replace_leaves
from robustlr.optim import _basis
from robustlr.optim._gda import GDAState
from robustlr.optim._layer_matrices import Mask, find_blocks, masked_paths
from robustlr.optim._second_order import KroneckerState
from robustlr.weights import active_ranks, cores_of, factors_in, is_structured


def adversary(state: optax.OptState, params: PyTree) -> PyTree:
    """The weights v of the `gtsono` or `gda` in `state`, in the shape of `params`, so that u = params - v.

    They are zero where there is no adversary. For a factorised weight they are those of its core.

    Args:
        state: The state of one `gtsono` or `gda`, or of any transform that wraps it.
        params: The parameters w = u + v.

    Examples:
        >>> params, optimizer = jnp.zeros(1), robustlr.optim.gda(0.1)
        >>> _, state = optimizer.update(jnp.ones(1), optimizer.init(params), params)
        >>> print(robustlr.optim.adversary(state, params))  # One step up the gradient.
        [0.1]
    """
    if len(games := game_states(state)) != 1:
        raise ValueError(f"state must hold the state of one gtsono or gda, found {len(games)}.")
    zeros = optax.tree.zeros_like(cores_of(params))
    if isinstance(games[0], GDAState):
        return replace_leaves(zeros, games[0].adversary)
    leaves = named_leaves(zeros)
    for path, block in find_blocks(zeros).items():
        if (v := games[0].layers[path].adversary) is not None:
            leaves |= block.leaves(v[...], leaves)
    return replace_leaves(zeros, leaves)


def game_states(state: optax.OptState) -> list[Any]:
    def is_game(node: Any) -> bool:
        return isinstance(node, KroneckerState | GDAState)

    return list(filter(is_game, jax.tree.leaves(state, is_leaf=is_game)))


def batch_adversary(grads: PyTree, params: PyTree, *, rho: Scalar, mask: Mask = None) -> PyTree:
    """Moves the parameters up the batch's gradient g, to params + rho g / |g|.

    Take the gradient at that point, and step the original `params` with it. This is sharpness-aware minimisation, not
    GTSONO. Unlike that game's adversary it does not reduce to weight decay, and it costs a second gradient.

    Args:
        grads: The gradient at `params`.
        params: Of a factorised weight, only the core moves.
        rho: The length of the move, over all parameters that take part.
        mask: Those parameters, as in Optax; by default all. A function sees each factorised weight as its core.

    Examples:
        >>> print(np.array(robustlr.optim.batch_adversary(jnp.array([3.0, 4.0]), jnp.zeros(2), rho=0.5)).round(2))
        [0.3 0.4]

    References:
        Foret et al., "Sharpness-Aware Minimization for Efficiently Improving Generalization", 2021.
    """
    check_number("rho", rho)
    cores, weights, slopes = cores_of(params), factors_in(params), named_leaves(cores_of(grads))
    slopes |= {path: _basis.mask(slopes[path], active_ranks(weight)) for path, weight in weights.items()}
    slopes = {path: widen(slopes[path]) for path in masked_paths(mask, cores, slopes)}
    norm, values = optax.tree.norm(slopes), named_leaves(cores)
    scale = rho / jnp.where(norm > 0, norm, 1)
    moved: dict[str, Any] = {p: values[p] + (scale * slope).astype(values[p].dtype) for p, slope in slopes.items()}
    moved |= {path: dataclasses.replace(weight, S=moved.get(path, weight.S)) for path, weight in weights.items()}
    return replace_leaves(params, moved, is_structured)

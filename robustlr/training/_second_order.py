"""Turns the options of SNOpt, GTSONO and GDA into an optimizer, and reads their diagnostics."""

from typing import Any

import jax
import optax

from robustlr import optim
from robustlr._tree import PyTree
from robustlr.optim import game_states
from robustlr.options import OptimizerOptions


def make_optimizer(options: OptimizerOptions, rate: optax.Schedule) -> optax.GradientTransformation:
    if options.optimizer == "snopt":
        return optim.snopt(
            rate, damping=options.damping, weight_decay=options.weight_decay, coupled_decay=options.coupled_decay
        )
    if options.optimizer == "gda":
        return optim.gda(rate, r_u=options.r_u, r_v=options.r_v)
    mask = _convolutions if options.optimizer == "c-gtsono" else None
    return optim.gtsono(rate, r_u=options.r_u, r_v=options.r_v, eps_u=options.eps_u, eps_v=options.eps_v, mask=mask)


def diagnostics(state: optax.OptState) -> dict[str, Any]:
    """What an epoch's metrics say of a Kronecker optimizer; nothing for any other."""
    for found in game_states(state):
        if isinstance(found, optim.KroneckerState):
            opposed = any(layer.adversary is not None for layer in found.layers.values())
            return {"failed_refreshes": int(found.failures), "nonconcave": float(found.nonconcave) if opposed else None}
    return {}


def _convolutions(params: PyTree) -> PyTree:
    mask = jax.tree.map(lambda leaf: leaf.ndim > 3, params)
    if not any(jax.tree.leaves(mask)):
        raise ValueError("--optimizer c-gtsono opposes the convolutions of images, and the model has none. Use gtsono.")
    return mask

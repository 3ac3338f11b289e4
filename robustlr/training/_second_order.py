"""Turns the options of SNOpt, GTSONO and GDA into an optimizer, and reads their diagnostics."""

import dataclasses
from typing import Any

import jax
import optax

from robustlr import optim
from robustlr._tree import PyTree
from robustlr.optim import GDA_DEFAULTS, Game, game_states
from robustlr.options import flag

_GAME = dataclasses.asdict(Game()) | {"learning_rate": 0.03, "weight_decay": None, "refresh_every": 100}
# Each optimizer's own options, with their defaults. None is for one that it does not take.
DEFAULTS: dict[str, dict[str, Any]] = {
    "snopt": {
        "learning_rate": 0.03,
        "weight_decay": 0.0,
        "damping": 0.05,
        "coupled_decay": False,
        "refresh_every": 100,
    },
    "gtsono": _GAME,
    "c-gtsono": _GAME,
    "gda": GDA_DEFAULTS | {"learning_rate": 0.1, "weight_decay": None},
}
_OPTIONS = "damping", "coupled_decay", "refresh_every", "r_u", "r_v", "eps_u", "eps_v"


def check_options(config: Any) -> None:
    own = DEFAULTS.get(config.optimizer, {})
    for name in _OPTIONS:
        if getattr(config, name) is not None and name not in own:
            takers = ", ".join(optimizer for optimizer, options in DEFAULTS.items() if name in options)
            raise ValueError(f"{flag(name)} is for {takers}; got --optimizer {config.optimizer}.")
    if config.weight_decay is not None and "r_u" in own:
        raise ValueError(f"--optimizer {config.optimizer} decays the weights by --r-u and --r-v, not --weight-decay.")
    if config.epsilon and (config.batch_adversary or "refresh_every" in own):
        culprit = "--batch-adversary" if config.batch_adversary else f"--optimizer {config.optimizer}"
        raise ValueError(f"{culprit} cannot go with --epsilon: it reads the batch beyond its private gradient.")


def make_optimizer(config: Any, rate: optax.Schedule) -> optax.GradientTransformation:
    if config.optimizer == "snopt":
        options = {name: getattr(config, name) for name in ("damping", "weight_decay", "coupled_decay")}
        return optim.snopt(rate, **options)
    if config.optimizer == "gda":
        return optim.gda(rate, r_u=config.r_u, r_v=config.r_v)
    mask = _convolutions if config.optimizer == "c-gtsono" else None
    return optim.gtsono(rate, r_u=config.r_u, r_v=config.r_v, eps_u=config.eps_u, eps_v=config.eps_v, mask=mask)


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

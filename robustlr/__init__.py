"""Small, robust and private models in JAX.

Importing this package loads the pure core only. `robustlr.models`, `robustlr.data` and `robustlr.training`
bring in Flax, Orbax and file access, and are imported by name.
"""

from robustlr import attacks, federated, linalg, multiindex, objectives, ode, optim, privacy, regularizers
from robustlr.weights._adapt import adapt
from robustlr.weights._adapters import DoRA, LoRA, adapter_dropout
from robustlr.weights._factored import factored
from robustlr.weights._factorize import factorize, initialize
from robustlr.weights._layers import Layer, layers
from robustlr.weights._lowrank import LowRank, Tucker, freeze_bases
from robustlr.weights._structured import Stacked, densify
from robustlr.weights._trainable import combine, trainable

__all__ = [
    "DoRA",
    "Layer",
    "LoRA",
    "LowRank",
    "Stacked",
    "Tucker",
    "adapt",
    "adapter_dropout",
    "attacks",
    "combine",
    "densify",
    "factored",
    "factorize",
    "federated",
    "freeze_bases",
    "initialize",
    "layers",
    "linalg",
    "multiindex",
    "objectives",
    "ode",
    "optim",
    "privacy",
    "regularizers",
    "trainable",
]

"""Small, robust models in JAX.

Importing this package loads the pure core only. `robustlr.models`, `robustlr.data` and `robustlr.training`
bring in Flax, Orbax and file access, and are imported by name.
"""

from robustlr import attacks, objectives, optim, regularizers
from robustlr.weights._factored import factored
from robustlr.weights._factorize import factorize, initialize
from robustlr.weights._layers import Layer, layers
from robustlr.weights._lowrank import LowRank, Tucker, freeze_bases
from robustlr.weights._structured import densify

__all__ = [
    "Layer",
    "LowRank",
    "Tucker",
    "attacks",
    "densify",
    "factored",
    "factorize",
    "freeze_bases",
    "initialize",
    "layers",
    "objectives",
    "optim",
    "regularizers",
]

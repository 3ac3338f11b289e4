"""Small, robust and private models in JAX.

Importing this package loads the pure core only. `robustlr.models`, `robustlr.data` and `robustlr.training`
bring in Flax, Orbax and file access, and are imported by name.
"""

from robustlr import attacks, federated, linalg, multiindex, objectives, ode, optim, privacy, regularizers
from robustlr.compression import compress, factorize
from robustlr.weights import (
    DoRA,
    Layer,
    LoRA,
    LowRank,
    Stacked,
    Tucker,
    adapt,
    adapter_dropout,
    combine,
    densify,
    factored,
    freeze_bases,
    initialize,
    layers,
    split_bases,
    trainable,
)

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
    "compress",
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
    "split_bases",
    "trainable",
]

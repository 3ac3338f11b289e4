"""Penalties that make a model less sensitive to its input, and controllers for their weights."""

from robustlr.regularizers._controllers import Controller, ControllerState, adaptive_weight, steady_weight
from robustlr.regularizers._linearity import cure, elle, gradalign, llr, per_example
from robustlr.regularizers._spectral import gram_deviation, spectral
from robustlr.regularizers._svd_prune import svd_prune

__all__ = [
    "Controller",
    "ControllerState",
    "adaptive_weight",
    "cure",
    "elle",
    "gradalign",
    "llr",
    "spectral",
    "steady_weight",
    "svd_prune",
]

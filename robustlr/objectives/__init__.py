"""Adversarial training: objectives that give a gradient for any optimizer, and a check on how training goes."""

from robustlr.objectives._checkup import Checkup, checkup
from robustlr.objectives._consistency import GAT, TRADES, NuAT
from robustlr.objectives._method import Method
from robustlr.objectives._objective import METHODS, Objective, ObjectiveInfo, ObjectiveState
from robustlr.objectives._penalties import DEFAULT_SHARE, PENALTIES, is_adaptive
from robustlr.objectives._perturbed import FGSM, PGD, AdvMixUp, Free, HalfBatch

__all__ = [
    "FGSM",
    "GAT",
    "PGD",
    "TRADES",
    "AdvMixUp",
    "Checkup",
    "Free",
    "HalfBatch",
    "NuAT",
    "Objective",
    "ObjectiveInfo",
    "ObjectiveState",
    "checkup",
]

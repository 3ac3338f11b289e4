"""Robust feature learning (Mousavi-Hosseini, Javanmard and Erdogdu, 2025): regression on a few directions of the input.

Standard training finds features that are also best for L2 robustness, so only the last layer is trained adversarially.
"""

from robustlr.multiindex._alignment import Alignment, alignment
from robustlr.multiindex._attacks import adversarial_risk, risk_bound, worst_case
from robustlr.multiindex._fit import Fit, fit
from robustlr.multiindex._learners import (
    batch_reuse_features,
    one_step_features,
    sgd_features,
    spectral_features,
    spread_features,
)
from robustlr.multiindex._least_risk import BestPredictor, best_predictor, least_risk
from robustlr.multiindex._network import TwoLayer, two_layer
from robustlr.multiindex._teachers import Teacher, teacher
from robustlr.multiindex._two_phase import two_phase

__all__ = [
    "Alignment",
    "BestPredictor",
    "Fit",
    "Teacher",
    "TwoLayer",
    "adversarial_risk",
    "alignment",
    "batch_reuse_features",
    "best_predictor",
    "fit",
    "least_risk",
    "one_step_features",
    "risk_bound",
    "sgd_features",
    "spectral_features",
    "spread_features",
    "teacher",
    "two_layer",
    "two_phase",
    "worst_case",
]

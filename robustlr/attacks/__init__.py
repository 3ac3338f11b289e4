"""Adversarial attacks, as pure functions of a key, a model and a batch."""

from robustlr.attacks._apgd import apgd
from robustlr.attacks._carlini_wagner import carlini_wagner
from robustlr.attacks._diagnostics import Diagnostics, Finding, diagnose
from robustlr.attacks._ensemble import EnsembleResult, autoattack
from robustlr.attacks._fab import fab
from robustlr.attacks._gradient import fgsm, pgd
from robustlr.attacks._problem import AttackResult
from robustlr.attacks._robustdlrt import jitter, max_normalized_fgsm, mixup
from robustlr.attacks._similarity import Similarity, feature_similarity
from robustlr.attacks._square import square
from robustlr.attacks._transfer import transfer

__all__ = [
    "AttackResult",
    "Diagnostics",
    "EnsembleResult",
    "Finding",
    "Similarity",
    "apgd",
    "autoattack",
    "carlini_wagner",
    "diagnose",
    "fab",
    "feature_similarity",
    "fgsm",
    "jitter",
    "max_normalized_fgsm",
    "mixup",
    "pgd",
    "square",
    "transfer",
]

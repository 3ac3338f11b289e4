"""Adversarial attacks, as pure functions of a key, a model and a batch."""

from robustlr.attacks._apgd import APGD, apgd
from robustlr.attacks._carlini_wagner import carlini_wagner
from robustlr.attacks._diagnostics import Diagnostics, Finding, diagnose, examine
from robustlr.attacks._ensemble import LABELS, EnsembleResult, adaptations, assemble, autoattack, drawn_verdicts
from robustlr.attacks._fab import fab
from robustlr.attacks._gradient import fgsm, pgd
from robustlr.attacks._losses import LOSSES, Loss, check_labels, check_logits, is_correct, negative_margin
from robustlr.attacks._precision import full_precision
from robustlr.attacks._problem import ApplyFn, AttackResult, Problem, constant, finite_part, for_loops, infer, pose
from robustlr.attacks._random_models import (
    SEARCH_DRAWS,
    VERDICT_DRAWS,
    correct_share,
    example_keys,
    over_draws,
    standing,
)
from robustlr.attacks._robustdlrt import jitter, max_normalized_fgsm, mixup
from robustlr.attacks._search import noise_key, run_keys
from robustlr.attacks._similarity import Similarity, feature_similarity
from robustlr.attacks._square import square
from robustlr.attacks._threat import (
    NORMS,
    Bounds,
    Threat,
    by_largest,
    check_bounds,
    check_threat,
    choose,
    each,
    features,
    oversized_radius,
)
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

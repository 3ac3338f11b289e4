"""Adversarial attacks, as pure functions of a key, a model and a batch."""

from robustlr.attacks._gradient import AttackResult, fgsm, pgd

__all__ = ["AttackResult", "fgsm", "pgd"]

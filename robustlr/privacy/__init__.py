"""Differential privacy for a row or a person: DP-SGD's gradient, its accounting, and a ledger that enforces it."""

from robustlr.privacy._accounting import ACCOUNTANTS, epsilon, noise_multiplier
from robustlr.privacy._chacha import key_from_bytes, secret_key
from robustlr.privacy._gradient import gradient
from robustlr.privacy._ledger import Account, Ledger
from robustlr.privacy._sums import ExampleLoss, GradientInfo

__all__ = ["Account", "GradientInfo", "Ledger", "epsilon", "gradient", "noise_multiplier", "secret_key"]

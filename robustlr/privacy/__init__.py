"""Differential privacy for one row of data: DP-SGD's gradient, its accounting, and a ledger that enforces it."""

from robustlr.privacy._accounting import ACCOUNTANTS, epsilon, noise_multiplier
from robustlr.privacy._chacha import key_from_bytes, secret_key
from robustlr.privacy._gradient import ExampleLoss, GradientInfo, gradient
from robustlr.privacy._ledger import Account, Ledger

__all__ = ["Account", "GradientInfo", "Ledger", "epsilon", "gradient", "noise_multiplier", "secret_key"]

"""Differential privacy for one row of data: DP-SGD's gradient, its accounting, and a ledger that enforces it."""

from robustlr.privacy._accounting import epsilon, noise_multiplier
from robustlr.privacy._chacha import secret_key
from robustlr.privacy._gradient import GradientInfo, gradient
from robustlr.privacy._ledger import Account, Ledger

__all__ = ["Account", "GradientInfo", "Ledger", "epsilon", "gradient", "noise_multiplier", "secret_key"]

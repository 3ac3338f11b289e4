"""Optax transforms for structured weights."""

from robustlr.optim._dlrt import dlrt
from robustlr.optim._resize import compact, resize
from robustlr.optim._state import DLRTState, ranks

__all__ = ["DLRTState", "compact", "dlrt", "ranks", "resize"]

"""Optax transforms: low-rank training and its baselines, and second-order and min-max steps."""

from robustlr.optim._adversary import adversary, batch_adversary
from robustlr.optim._condlr import condlr
from robustlr.optim._curvature import Curvature, grad_and_curvature
from robustlr.optim._dlrt import dlrt
from robustlr.optim._gda import GDAState, gda
from robustlr.optim._resize import compact, resize
from robustlr.optim._second_order import KroneckerState, gtsono, matched_snopt, snopt
from robustlr.optim._state import DLRTState, ranks
from robustlr.optim._stiefel import stiefel

__all__ = [
    "Curvature",
    "DLRTState",
    "GDAState",
    "KroneckerState",
    "adversary",
    "batch_adversary",
    "compact",
    "condlr",
    "dlrt",
    "gda",
    "grad_and_curvature",
    "gtsono",
    "matched_snopt",
    "ranks",
    "resize",
    "snopt",
    "stiefel",
]

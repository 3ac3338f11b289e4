"""Optax transforms: low-rank training and its baselines, and second-order and min-max steps."""

from robustlr.optim._adversary import adversary, batch_adversary, game_states
from robustlr.optim._average import average
from robustlr.optim._basis import augment, mask, plan_truncation, rotate
from robustlr.optim._condlr import condlr
from robustlr.optim._curvature import Curvature, curvature_of, empty_sums, grad_and_curvature, on_each_device, tapped
from robustlr.optim._dlrt import dlrt
from robustlr.optim._game import Game
from robustlr.optim._gda import GDA_DEFAULTS, GDAState, gda
from robustlr.optim._moments import RULES
from robustlr.optim._relative import relative
from robustlr.optim._resize import capacities, compact, end_cycle, resize
from robustlr.optim._second_order import KroneckerState, gtsono, matched_snopt, snopt
from robustlr.optim._state import DLRTState, Limits, ranks
from robustlr.optim._stiefel import stiefel

__all__ = [
    "Curvature",
    "DLRTState",
    "GDAState",
    "KroneckerState",
    "adversary",
    "average",
    "batch_adversary",
    "compact",
    "condlr",
    "dlrt",
    "gda",
    "grad_and_curvature",
    "gtsono",
    "matched_snopt",
    "ranks",
    "relative",
    "resize",
    "snopt",
    "stiefel",
]

"""The drivers that train and evaluate, and the files that they write."""

from robustlr.deploy import Predictions, Trained, export, load, load_params, predict
from robustlr.evaluation import evaluate, evaluate_runs
from robustlr.options import CompressConfig, Config, FederateConfig
from robustlr.runtime import join_hosts
from robustlr.simulation import federate
from robustlr.store import restore, save
from robustlr.training import _compress as compressing
from robustlr.training._compress import compress
from robustlr.training._defaults import with_defaults
from robustlr.training._feed import batches
from robustlr.training._loop import LOOK_EVERY
from robustlr.training._plan import Plan
from robustlr.training._planning import make_plan
from robustlr.training._step import Tally, TrainState, make_step
from robustlr.training._train import finish, train

__all__ = [
    "CompressConfig",
    "Config",
    "FederateConfig",
    "Predictions",
    "Trained",
    "compress",
    "evaluate",
    "evaluate_runs",
    "export",
    "federate",
    "join_hosts",
    "load",
    "load_params",
    "predict",
    "restore",
    "save",
    "train",
]

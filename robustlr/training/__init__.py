"""The drivers that train and evaluate, and the files that they write."""

from robustlr.deploy import Predictions, export, predict
from robustlr.evaluation import evaluate, evaluate_runs
from robustlr.runtime import join_hosts
from robustlr.simulation import FederateConfig, federate
from robustlr.store import Trained, load, restore, save
from robustlr.training._config import Config
from robustlr.training._defaults import with_defaults
from robustlr.training._feed import batches
from robustlr.training._loop import LOOK_EVERY
from robustlr.training._methods import unused_options
from robustlr.training._plan import make_plan
from robustlr.training._presets import PRESETS, TUNED, TUNED_RATES
from robustlr.training._step import Tally, TrainState, make_step
from robustlr.training._train import train

__all__ = [
    "Config",
    "FederateConfig",
    "Predictions",
    "Trained",
    "evaluate",
    "evaluate_runs",
    "export",
    "federate",
    "join_hosts",
    "load",
    "predict",
    "restore",
    "save",
    "train",
]

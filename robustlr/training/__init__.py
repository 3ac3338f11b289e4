"""The drivers that train and evaluate, and the files that they write."""

from robustlr.training._config import Config
from robustlr.training._evaluate import evaluate
from robustlr.training._evaluate_runs import evaluate_runs
from robustlr.training._federation._config import FederateConfig
from robustlr.training._federation._federate import federate
from robustlr.training._storage import restore, save
from robustlr.training._train import train
from robustlr.training._trained import Trained, load

__all__ = [
    "Config",
    "FederateConfig",
    "Trained",
    "evaluate",
    "evaluate_runs",
    "federate",
    "load",
    "restore",
    "save",
    "train",
]

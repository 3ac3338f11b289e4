"""The drivers that train and evaluate, and the files that they write."""

from robustlr.training._config import Config
from robustlr.training._evaluate import evaluate
from robustlr.training._evaluate_runs import evaluate_runs
from robustlr.training._export import export
from robustlr.training._federation._config import FederateConfig
from robustlr.training._federation._federate import federate
from robustlr.training._hosts import join_hosts
from robustlr.training._predict import Predictions, predict
from robustlr.training._storage import restore, save
from robustlr.training._train import train
from robustlr.training._trained import Trained, load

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

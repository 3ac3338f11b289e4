"""The trainer, and the files that it writes."""

from robustlr.training._config import Config
from robustlr.training._storage import restore, save
from robustlr.training._train import train
from robustlr.training._trained import Trained, load

__all__ = ["Config", "Trained", "load", "restore", "save", "train"]

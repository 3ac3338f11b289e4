"""The drivers for a finished model: `predict` and `export`."""

from robustlr.deploy._export import export
from robustlr.deploy._finished_run import FinishedRun, example_input, open_run
from robustlr.deploy._predict import Predictions, as_csv, predict
from robustlr.deploy._trained import Trained, load

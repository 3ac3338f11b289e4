"""The drivers for a finished model: `predict` and `export`."""

from robustlr.deploy._export import FORMATS, export
from robustlr.deploy._predict import Predictions, as_csv, predict

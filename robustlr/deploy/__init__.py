"""The drivers for a finished model: `predict` and `export`."""

from robustlr.deploy._export import export, quantization_of
from robustlr.deploy._finished_run import FinishedRun, example_input, open_run, stored_model
from robustlr.deploy._formats import has_onnx, require_onnx
from robustlr.deploy._own_model import load_params
from robustlr.deploy._predict import Predictions, as_csv, predict
from robustlr.deploy._shipping import Shipment, SizeEstimate, estimate_size, ship
from robustlr.deploy._trained import Trained, load

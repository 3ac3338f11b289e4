"""The drivers that attack a model: `evaluate` and `evaluate_runs`."""

from robustlr.evaluation._comparison import compare_runs
from robustlr.evaluation._evaluate import default_batch_size, evaluate
from robustlr.evaluation._evaluate_runs import evaluate_runs

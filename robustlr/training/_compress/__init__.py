"""The driver `compress`: a trained model in, a small file out."""

from robustlr.training._compress._likeness import Likeness
from robustlr.training._compress._plan import Plan, make_plan
from robustlr.training._compress._recovery import recover
from robustlr.training._compress._run import compress
from robustlr.training._compress._start import analysed

"""The driver `compress`: a trained model in, a small file out."""

from robustlr.training._compress._attacks import ATTACK_STEPS, JUDGING_STEPS, attacked_calibration, left_clean
from robustlr.training._compress._likeness import Likeness
from robustlr.training._compress._plan import Plan
from robustlr.training._compress._planning import make_plan
from robustlr.training._compress._recovery import temperature, varied
from robustlr.training._compress._run import compress, finish
from robustlr.training._compress._shipped import milliseconds, shipped, usual_inputs
from robustlr.training._compress._start import analysed

"""The options of the drivers, each declared once in a typed group."""

from robustlr.options._adversary import ATTACK_STEPS, IMAGENET_PENALTY, TERM_WEIGHTS, AdversarialOptions
from robustlr.options._compress import NOT_FOR_COMPRESS, CompressConfig, RecoveryOptions
from robustlr.options._data import MARKS, TEXT_READING, USUAL_TOKENS, DataOptions
from robustlr.options._federate import TEXT_ONLY, ClientOptions, FederateConfig, JointOptions
from robustlr.options._fields import Declaration, Options, declarations, flag
from robustlr.options._finished_runs import FORMATS, QUANTIZATIONS, EvaluateOptions, ExportOptions, PredictOptions
from robustlr.options._hosts import HostOptions
from robustlr.options._low_rank import LowRankOptions, unused_options
from robustlr.options._model import EARLIER_RUNS, MODEL_OPTIONS, ModelOptions, SolverOptions
from robustlr.options._optimizer import SECOND_ORDER, OptimizerOptions
from robustlr.options._presets import ELLE_PAPER, PRESETS, TUNED, TUNED_RATES
from robustlr.options._run import PrivacyOptions, RunOptions
from robustlr.options._sites import NOT_FOR_COORDINATE, CoordinateConfig, LinkOptions, SiteConfig, host_and_port
from robustlr.options._train import Config

"""The driver `federate`, which runs all clients in one job, and the parts of it that real sites use too."""

from robustlr.options import FederateConfig
from robustlr.simulation._clients import Clients, Job, client_step
from robustlr.simulation._defaults import with_defaults
from robustlr.simulation._federate import federate
from robustlr.simulation._learner import Facts, Learner, facts_of, is_text
from robustlr.simulation._plan import JointPlan, make_plan
from robustlr.simulation._report import write_results
from robustlr.simulation._rounds import History, Meter, run_rounds
from robustlr.simulation._rows import public_rows, row_digests
from robustlr.simulation._setup import Setup, make_learner, make_setup, resolved

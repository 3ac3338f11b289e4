"""The driver `federate`, which runs all clients in one job."""

from robustlr.options import FederateConfig
from robustlr.simulation._clients import client_step
from robustlr.simulation._defaults import with_defaults
from robustlr.simulation._federate import federate
from robustlr.simulation._plan import make_plan

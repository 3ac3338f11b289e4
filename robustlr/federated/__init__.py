"""Federated training as pure functions: who holds which rows, who takes part, and the steps of a round."""

from robustlr.federated._aggregation import finite_clients
from robustlr.federated._federation import Federation
from robustlr.federated._fedlrt import CORRECTIONS, FeDLRT
from robustlr.federated._message import Message
from robustlr.federated._population import partition, schedule
from robustlr.federated._rules import RULES, Round, Rule

__all__ = ["FeDLRT", "Federation", "Message", "Round", "Rule", "finite_clients", "partition", "schedule"]

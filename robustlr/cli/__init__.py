"""The `robustlr` command."""

from robustlr.cli._hosts import add_host_options, join_if_asked
from robustlr.cli._main import main
from robustlr.cli._options import parser

__all__ = ["main"]

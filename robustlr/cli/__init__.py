"""The `robustlr` command."""

from robustlr.cli._hosts import add_host_options, join_if_asked
from robustlr.cli._main import main

__all__ = ["main"]

"""The `robustlr` command."""

from robustlr.cli._main import main

__all__ = ["main"]

"""The flags by which a command or a script joins a job of several processes."""

import argparse
from typing import Any

from robustlr.cli._flags import add_flags
from robustlr.options import HostOptions
from robustlr.runtime import join_hosts


def add_host_options(command: argparse.ArgumentParser) -> None:
    add_flags(command, HostOptions)


def join_if_asked(options: dict[str, Any]) -> None:
    """Takes those flags out of the parsed options."""
    place = {name: options.pop(name, None) for name in ("coordinator", "processes", "process_id")}
    if options.pop("distributed", False) or any(value is not None for value in place.values()):
        join_hosts(**place)

"""The flags by which a command or a script joins a job of several processes."""

import argparse
from typing import Any

from robustlr import training


def add_host_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("several hosts").add_argument
    add("--distributed", action="store_true", help="join the other processes of a TPU pod or a Slurm job")
    add("--coordinator", metavar="HOST:PORT", help="in its place, the address of the first process")
    add("--processes", type=int, metavar="N", help="with that, how many there are")
    add("--process-id", type=int, metavar="N", help="and this one's number, from 0")


def join_if_asked(options: dict[str, Any]) -> None:
    """Takes those flags out of the parsed options."""
    place = {name: options.pop(name, None) for name in ("coordinator", "processes", "process_id")}
    if options.pop("distributed", False) or any(value is not None for value in place.values()):
        training.join_hosts(**place)

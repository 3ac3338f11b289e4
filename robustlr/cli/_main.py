"""Parses the command line, and turns mistakes into one line on standard error."""

import argparse
import dataclasses
import logging
import os
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Any, NoReturn

from robustlr import training
from robustlr.cli._allocator import retain_freed_memory
from robustlr.training._config import flag
from robustlr.training._wording import summary


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"robustlr: error: {message}. See `{self.prog} --help`.\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. The exit status is 2 for a mistake in the input, and 1 for a run that failed."""
    options = vars(_parser().parse_args(argv))
    del options["command"]
    out = options.pop("out")
    retain_freed_memory()
    sys.path.append(os.getcwd())  # For --model package.module:function.
    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax's notes on its own defaults.
    try:
        report = training.train(training.Config(**options), out)
    except (ValueError, TypeError) as error:
        return _fail(error, 2)
    except (FloatingPointError, OSError) as error:
        return _fail(error, 1)
    except KeyboardInterrupt:
        print("robustlr: interrupted. The same command resumes the run.", file=sys.stderr)
        return 130
    print(f"{summary(report)}\nReport         {os.path.join(out, 'report.html')}")
    return 0


def _fail(error: Exception, status: int) -> int:
    if os.environ.get("ROBUSTLR_TRACEBACK"):
        raise error
    print(f"robustlr: error: {' '.join(str(error).split())}", file=sys.stderr)
    return status


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="robustlr", description="Make a model small and robust, and measure both.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=metadata.version("robustlr"))
    commands = parser.add_subparsers(dest="command", required=True)
    train = commands.add_parser(
        "train",
        help="train a model and write its report",
        description="Train a model and report its size, accuracy and robustness. The same command again resumes.",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    train.add_argument("--out", default="runs/train", metavar="RUN", help="the run folder (default: runs/train)")
    for field in dataclasses.fields(training.Config):
        kind, text = field.metadata["kind"], field.metadata["help"]
        forms: dict[type, dict[str, Any]] = {
            bool: {"action": argparse.BooleanOptionalAction},
            tuple: {"type": _radius, "nargs": "+", "metavar": "RADIUS"},
        }
        metavar = None if "choices" in field.metadata else {int: "N", float: "X"}.get(kind)
        form = forms.get(kind, {"type": kind, "choices": field.metadata.get("choices"), "metavar": metavar})
        train.add_argument(
            flag(field.name), help=text if field.default is None else f"{text} (default: {field.default})", **form
        )
    return parser


def _radius(text: str) -> float:
    numerator, slash, denominator = text.partition("/")
    try:
        return float(numerator) / float(denominator if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise argparse.ArgumentTypeError(f"expected a number or a fraction such as 8/255, got {text!r}") from None

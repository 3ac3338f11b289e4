"""The commands and their flags."""

import argparse
import dataclasses
import re
from importlib import metadata
from typing import Any, NoReturn

from robustlr import training
from robustlr.attacks import NORMS
from robustlr.cli._hosts import add_host_options
from robustlr.deploy import FORMATS
from robustlr.evaluation import RUN_ENSEMBLES
from robustlr.options import PrivacyOptions, flag


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._negative_number_matcher = re.compile(r"-[\d.]")  # So that -8/255 is a bad radius, not an unknown flag.

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"robustlr: error: {message}. See `{self.prog} --help`.\n")


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="robustlr", description="Make a model small, robust and private.", allow_abbrev=False)
    top.add_argument("--version", action="version", version=metadata.version("robustlr"))
    commands = top.add_subparsers(dest="command", required=True)
    shared: dict[str, Any] = {"allow_abbrev": False, "argument_default": argparse.SUPPRESS}
    description = "Train a model and report its size, accuracy and robustness. The same command again resumes."
    train = commands.add_parser("train", help="train a model and write its report", description=description, **shared)
    _run_options(train, training.Config, "runs/train")
    description = "Fine-tune a model on clients' rows, with differential privacy. The same command again resumes."
    federate = commands.add_parser("federate", help="train privately over clients", description=description, **shared)
    _run_options(federate, training.FederateConfig, "runs/federate")
    description = "Attack finished runs and add the figures to their reports. The same command again resumes."
    _evaluate(
        commands.add_parser("evaluate", help="run AutoAttack on finished runs", description=description, **shared)
    )
    description = "Classify files with a finished model, and print a CSV table."
    _predict(commands.add_parser("predict", help="classify pictures or rows", description=description, **shared))
    description = "Write a finished model for deployment, with its class names and preprocessing."
    _export(commands.add_parser("export", help="write safetensors, StableHLO, ONNX", description=description, **shared))
    return top


def _run_options(command: argparse.ArgumentParser, config: type, out: str) -> None:
    command.add_argument("--out", default=out, metavar="RUN", help=f"the run folder (default: {out})")
    command.add_argument("--tensorboard", action="store_true", help="log to RUN/tensorboard too; needs that extra")
    add_host_options(command)
    private, privacy = (
        {field.name for field in dataclasses.fields(PrivacyOptions)},
        command.add_argument_group("privacy"),
    )
    for field in dataclasses.fields(config):
        kind, text, many = field.metadata["kind"], field.metadata["help"], field.metadata.get("many")
        metavar = None if "choices" in field.metadata else {int: "N", float: "X"}.get(kind)
        form = {"type": kind, "choices": field.metadata.get("choices"), "metavar": metavar}
        if kind is bool:
            form = {"action": "store_true" if field.name.startswith("no_") else argparse.BooleanOptionalAction}
        elif many or kind is tuple:
            form = form | {"nargs": "+", "action": "extend"} if many else _RADII
        if field.default is not None:
            text += f" (default: {' '.join(field.default) if many else field.default})"  # type: ignore[arg-type]
        group = privacy if field.name in (*private, "no_privacy", "public_labels") else command
        group.add_argument(flag(field.name), help=text, **form)


def _evaluate(command: argparse.ArgumentParser) -> None:
    add_host_options(command)
    add = command.add_argument
    add("runs", nargs="+", metavar="RUN", help="a run folder; several are set side by side")
    add("--eps", help="radii in the units of the data, such as 8/255 (default: the run's middle one)", **_RADII)
    add("--norm", choices=NORMS, help="the norm (default: the run's)")
    add(
        "--ensemble", choices=RUN_ENSEMBLES, help="a version of AutoAttack, or the weaker quick one (default: standard)"
    )
    add("--limit", type=int, metavar="N", help="how many random test examples to attack (default: 1000)")
    add("--seed", type=int, metavar="N", help="decides those examples and the attacks' draws (default: 0)")
    add("--data", help="where the run's data is, if it has moved")
    add("--batch-size", type=int, metavar="N", help="examples per step; lower it if memory runs out")
    add("--out", metavar="PAGE", help="the page that compares runs (default: comparison.html beside the first)")


def _predict(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("run", metavar="RUN", help="a run folder, or its export")
    add("files", nargs="+", metavar="FILE", help="a picture or a folder of them, a table, or an .npz file with x")
    add("--top", type=int, metavar="N", help="how many classes to list for each example (default: 1)")
    add("--batch-size", type=int, metavar="N", help="examples per step (default: 64)")
    add("--decimal", choices=("point", "comma"), help="the mark of a table whose numbers could be read with either")
    add("--encoding", metavar="NAME", help="that of a text table, such as cp1250 (default: detected)")


def _export(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("run", metavar="RUN", help="a run folder")
    add("--format", nargs="+", choices=FORMATS, help="by default all; onnx needs the extra of that name")
    add("--rk4-steps", type=int, metavar="N", help="replace a neural ODE's solver by that many steps of RK4")
    add("--out", metavar="FOLDER", help="where to write (default: RUN/export)")


def _radius(text: str) -> float:
    numerator, slash, denominator = text.partition("/")
    try:
        return float(numerator) / float(denominator if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise argparse.ArgumentTypeError(f"expected a number or a fraction such as 8/255, got {text!r}") from None


_RADII: dict[str, Any] = {"type": _radius, "nargs": "+", "metavar": "RADIUS"}

"""The commands and their arguments."""

import argparse
import re
from importlib import metadata
from typing import Any, NoReturn

from robustlr.cli._flags import add_flags
from robustlr.options import (
    NOT_FOR_COMPRESS,
    NOT_FOR_COORDINATE,
    CompressConfig,
    Config,
    CoordinateConfig,
    EvaluateOptions,
    ExportOptions,
    FederateConfig,
    HostOptions,
    LinkOptions,
    PredictOptions,
    SiteConfig,
)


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

    def command(name: str, usage: str, summary: str, description: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            usage=f"%(prog)s {usage}",
            help=summary,
            description=description,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )

    resumes = "The same command again resumes."
    compress = command(
        "compress",
        "--model MODEL [--data DATA] (--compression X | --megabytes X) [options]",
        "make a trained model small",
        f"Make a trained model small, with no need of labels, export it and measure that file. {resumes}",
    )
    compress.add_argument(
        "--out", default="runs/compress", metavar="RUN", help="the run folder (default: runs/compress)"
    )
    add_flags(compress, CompressConfig, without=NOT_FOR_COMPRESS)

    train = command(
        "train",
        "[options]",
        "train a model and write its report",
        f"Train a model and report its size, accuracy and robustness. {resumes}",
    )
    federate = command(
        "federate",
        "(--epsilon X | --no-privacy) [options]",
        "train privately over simulated clients",
        f"Fine-tune a model on clients' rows, with differential privacy. {resumes}",
    )
    for run, options, out in ((train, Config, "runs/train"), (federate, FederateConfig, "runs/federate")):
        run.add_argument("--out", default=out, metavar="RUN", help=f"the run folder (default: {out})")
        add_flags(run, options, HostOptions)
        run.add_argument("--tensorboard", action="store_true", help="log to RUN/tensorboard too; needs that extra")

    coordinate = command(
        "coordinate",
        "--sites NAME [NAME ...] --data PUBLIC [options]",
        "train with real sites, over Flower",
        f"Invite sites, and average what they learn from rows that never leave them. {resumes}",
    )
    coordinate.add_argument("--out", default="runs/joint", metavar="RUN", help="the run folder (default: runs/joint)")
    add_flags(coordinate, CoordinateConfig, LinkOptions, without=NOT_FOR_COORDINATE)

    site = command(
        "site",
        "INVITATION --data DATA (--epsilon X | --no-privacy) [options]",
        "take part in a coordinator's run",
        "Train on your own rows, within your own privacy budget. The same command again rejoins the run.",
    )
    site.add_argument("invitation", metavar="INVITATION", help="the file that the coordinator sent you")
    add_flags(site, SiteConfig, without=["invitation"])

    evaluate = command(
        "evaluate",
        "RUN [RUN ...] [options]",
        "run AutoAttack on finished runs",
        f"Attack finished runs and add the figures to their reports. {resumes}",
    )
    evaluate.add_argument("runs", nargs="+", metavar="RUN", help="a run folder; several are set side by side")
    evaluate.add_argument(
        "--out", metavar="PAGE", help="the page that compares runs (default: comparison.html beside the first)"
    )
    add_flags(evaluate, EvaluateOptions, HostOptions)

    predict = command(
        "predict",
        "RUN FILE [FILE ...] [options]",
        "answer for pictures, rows or texts",
        "Run a finished model on files, and print a CSV table.",
    )
    predict.add_argument("run", metavar="RUN", help="a run folder, or its export")
    predict.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help="a picture or a folder of them, a table, a .txt file of one text a line, or an .npz file with x",
    )
    add_flags(predict, PredictOptions)

    export = command(
        "export",
        "RUN [options]",
        "write safetensors, StableHLO, ONNX",
        "Write a finished model for deployment, with its class names and preprocessing.",
    )
    export.add_argument("run", metavar="RUN", help="a run folder")
    export.add_argument("--out", metavar="FOLDER", help="where to write (default: RUN/export)")
    add_flags(export, ExportOptions)
    return top

"""Runs a command, and turns mistakes into one line on standard error."""

import logging
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from etils import epath

from robustlr import training
from robustlr._checks import check_integer
from robustlr.cli._allocator import retain_freed_memory
from robustlr.cli._hosts import join_if_asked
from robustlr.cli._options import parser
from robustlr.data._bucket import in_bucket
from robustlr.data._paths import as_path
from robustlr.ode._adaptive import out_of_steps
from robustlr.training import _comparison, _hosts
from robustlr.training._federation._page import summary as federated_summary
from robustlr.training._predict import as_csv
from robustlr.training._wording import summary


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. The exit status is 2 for a mistake in the input, and 1 for a run that failed."""
    options = vars(parser().parse_args(argv))
    retain_freed_memory()
    sys.path.append(os.getcwd())  # For --model package.module:function.
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs its defaults, and the errors that it raises.
    logging.getLogger("jax._src.callback").setLevel(logging.CRITICAL)  # It logs the errors that it also raises.
    try:
        join_if_asked(options)
        result = _COMMANDS[options.pop("command")](**options)
        if _hosts.is_first():
            print(result)
    except (ValueError, TypeError, RuntimeError) as error:
        if complaint := out_of_steps(error):
            return _fail(RuntimeError(complaint.replace("max_steps", "--solver-max-steps")), 1)
        if _hosts.count() > 1 and re.search(r"Gloo|NCCL|UNAVAILABLE|DEADLINE_EXCEEDED", str(error)):
            return _fail(error, 1, " Another process has failed. Start them all again to resume.")
        if isinstance(error, RuntimeError):
            raise
        return _fail(error, 2)
    except FloatingPointError as error:
        return _fail(error, 1)
    except OSError as error:
        return _fail(error, 1, " Once that is mended, the same command goes on from what is stored.")
    except KeyboardInterrupt:
        print("robustlr: interrupted. The same command resumes the run.", file=sys.stderr)
        return 130
    return 0


def _train(out: str, tensorboard: bool = False, **options: Any) -> str:
    report = training.train(training.Config(**options), out, tensorboard=tensorboard)
    return f"{summary(report)}\nReport         {os.path.join(out, 'report.html')}"


def _federate(out: str, tensorboard: bool = False, **options: Any) -> str:
    report = training.federate(training.FederateConfig(**options), out, tensorboard=tensorboard)
    lines = [federated_summary(report), f"Report         {os.path.join(out, 'report.html')}"]
    adapter = os.path.join(out, "adapter")
    return "\n".join(lines + [f"PEFT adapter   {adapter}"] * as_path(adapter).is_dir())


def _evaluate(runs: list[str], out: str | None = None, **options: Any) -> str:
    page = None
    if out or (len(runs) > 1 and as_path(runs[0]).is_dir()):
        above = as_path(runs[0]).parent if in_bucket(runs[0]) else Path(os.path.normpath(Path(runs[0], os.pardir)))
        page = as_path(out) if out else above / "comparison.html"
        _comparison.check_writable(page)
    evaluations = training.evaluate_runs(runs, **options)
    if page:
        _comparison.write_page(page, runs, evaluations)
    return f"{_comparison.as_text(runs, evaluations)}\nReport: {page or os.path.join(runs[0], 'report.html')}"


def _predict(run: str, files: list[str], top: int = 1, **options: Any) -> str:
    check_integer("--top", top)
    return as_csv(training.predict(run, files, **options), top)


def _export(run: str, out: str | None = None, format: list[str] | None = None, **options: Any) -> str:
    paths = training.export(run, out, formats=format, **options)
    lines = [f"{name:15}{path} ({epath.Path(path).stat().length / 1e6:.2f} MB)" for name, path in paths.items()]
    if format is None and "onnx" not in paths:
        lines.append("onnx           needs an extra: pip install '.[onnx]'")
    return "\n".join([*lines, f"Classes and preprocessing are in {min(paths.values()).with_suffix('.json')}."])


_COMMANDS: dict[str, Callable[..., str]] = {
    "train": _train,
    "federate": _federate,
    "evaluate": _evaluate,
    "predict": _predict,
    "export": _export,
}


def _fail(error: Exception, status: int, remedy: str = "") -> int:
    if os.environ.get("ROBUSTLR_TRACEBACK"):
        raise error
    print(f"robustlr: error: {' '.join(str(error).split())}{remedy}", file=sys.stderr)
    return status

"""Runs a command, and turns mistakes into one line on standard error."""

import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from etils import epath

from robustlr import training
from robustlr.cli._hosts import join_if_asked
from robustlr.cli._options import parser
from robustlr.deploy import as_csv, quantization_of
from robustlr.evaluation import compare_runs
from robustlr.ode import out_of_steps
from robustlr.options import CoordinateConfig, LinkOptions, PredictOptions, SiteConfig
from robustlr.reports import compression_summary, federation_summary, site_summary, sites_lines, summary
from robustlr.runtime import as_path, hosts, rest_idle_threads, retain_freed_memory, use_compilation_cache
from robustlr.store import upgraded

_LESS_MEMORY = " Lower --batch-size or --microbatch, or take a smaller model."
_NO_NEWS = (
    r"_SignalingThread\.run\(\) raised",  # Orbax logs a traceback, and then raises the error that `main` reports.
    r"jax\.\w+_callback failed",  # So does JAX.
    r"Excluding this order from the epsilon",  # The accountant's other orders still give a bound.
)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. The exit status is 2 for a mistake in the input, and 1 for a run that failed."""
    options = vars(parser().parse_args(argv))
    retain_freed_memory()
    rest_idle_threads()
    if "epsilon" not in options:  # The shapes of a private run's programs could tell of its rows.
        use_compilation_cache()
    sys.path.append(os.getcwd())  # For --model package.module:function.
    for library in ("absl", "jax._src.callback"):
        logging.getLogger(library).addFilter(_is_news)
    try:
        join_if_asked(options)
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            result = _COMMANDS[options.pop("command")](**options)
        if hosts.is_first():
            print(result)
    except (ValueError, TypeError, RuntimeError) as error:
        if complaint := out_of_steps(error):
            return _fail(RuntimeError(complaint.replace("max_steps", "--solver-max-steps")), 1)
        if hosts.count() > 1 and re.search(r"Gloo|NCCL|UNAVAILABLE|DEADLINE_EXCEEDED", str(error)):
            return _fail(error, 1, " Another process has failed. Start them all again to resume.")
        if "RESOURCE_EXHAUSTED" in str(error):
            return _fail(RuntimeError(str(error).splitlines()[0]), 1, _LESS_MEMORY)
        if isinstance(error, RuntimeError):
            raise
        return _fail(error, 2)
    except MemoryError as error:
        return _fail(MemoryError(f"Out of memory. {error}"), 1, _LESS_MEMORY)
    except FloatingPointError as error:
        return _fail(error, 1)
    except OSError as error:
        return _fail(error, 1, " Once that is mended, the same command goes on from what is stored.")
    except KeyboardInterrupt:
        print("robustlr: interrupted. The same command resumes the run.", file=sys.stderr)
        return 130
    return 0


def _is_news(record: logging.LogRecord) -> bool:
    return not any(re.search(pattern, record.getMessage()) for pattern in _NO_NEWS)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"robustlr: warning: {' '.join(str(message).split())}", file=sys.stderr)


def _train(out: str, tensorboard: bool = False, **options: Any) -> str:
    report = training.train(training.Config(**options), out, tensorboard=tensorboard)
    return f"{summary(upgraded('report.json', report))}\nReport         {os.path.join(out, 'report.html')}"


def _compress(out: str, **options: Any) -> str:
    report = training.compress(training.CompressConfig(**options), out)
    places = (
        f"{name:15}{os.path.join(out, file)}" for name, file in (("Model", report["file"]), ("Report", "report.html"))
    )
    return "\n".join([compression_summary(upgraded("report.json", report)), *places])


def _federate(out: str, tensorboard: bool = False, **options: Any) -> str:
    return _federation_lines(training.federate(training.FederateConfig(**options), out, tensorboard=tensorboard), out)


def _coordinate(out: str, **options: Any) -> str:
    link = {name: options.pop(name) for name in LinkOptions.names() if name in options}
    return _federation_lines(_flower().coordinate(CoordinateConfig(**options), out, **link), out)


def _site(**options: Any) -> str:
    return site_summary(_flower().site(SiteConfig(**options)))


def _flower() -> Any:
    try:
        from robustlr import flower
    except ModuleNotFoundError as error:
        raise ValueError(error.msg) from None
    return flower


def _federation_lines(report: dict[str, Any], out: str) -> str:
    report, adapter = upgraded("report.json", report), os.path.join(out, "adapter")
    lines = [federation_summary(report), *sites_lines(report["federation"])]
    lines.append(f"Report         {os.path.join(out, 'report.html')}")
    return "\n".join(lines + [f"PEFT adapter   {adapter}"] * as_path(adapter).is_dir())


def _predict(run: str, files: list[str], top: int = PredictOptions.top, **options: Any) -> str:
    PredictOptions(top=top)  # Checks it.
    answers, encoding = training.predict(run, files, **options), sys.stdout.encoding or "utf-8"
    for note in answers.notes:
        print(note, file=sys.stderr)
    return as_csv(answers, top).encode(encoding, "backslashreplace").decode(encoding)  # One name must not lose all.


def _export(run: str, out: str | None = None, format: list[str] | None = None, **options: Any) -> str:
    paths = training.export(run, out, formats=format, **options)
    lines = [f"{name:15}{path} ({epath.Path(path).stat().length / 1e6:.2f} MB)" for name, path in paths.items()]
    if "onnx" in paths and (options.get("quantize") or quantization_of(run)) == "int8":
        lines.append("The ONNX file's large weights are int8." + " The other formats keep floats." * (len(paths) > 1))
    if format is None and "onnx" not in paths:
        lines.append("onnx           needs an extra: pip install '.[onnx]'")
    return "\n".join(
        [*lines, f"The outputs' meaning and the preprocessing are in {min(paths.values()).with_suffix('.json')}."]
    )


_COMMANDS: dict[str, Callable[..., str]] = {
    "compress": _compress,
    "train": _train,
    "federate": _federate,
    "coordinate": _coordinate,
    "site": _site,
    "evaluate": compare_runs,
    "predict": _predict,
    "export": _export,
}


def _fail(error: Exception, status: int, remedy: str = "") -> int:
    if os.environ.get("ROBUSTLR_TRACEBACK"):
        raise error
    print(f"robustlr: error: {' '.join(str(error).split())}{remedy}", file=sys.stderr)
    return status

"""The manual's examples run, and its references are whole."""

import dataclasses
import inspect
import re
import shlex

import pytest

import robustlr
from robustlr import data, models, training
from robustlr.cli._options import parser
from robustlr.options._fields import flag
from tests.helpers import ROOT

PAGES = {path.name: path.read_text() for path in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]}
LONG = "multiindex.md", "deploy.md", "robustness.md"
OF_THE_JOB = "tensorboard", "distributed", "coordinator", "processes", "process_id"
CONFIGS = {"train": training.Config, "federate": training.FederateConfig}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name in LONG))
        for name, text in PAGES.items()
        if "```python" in text
    ],
)
def test_python_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    for block in re.findall(r"```python\n(.*?)```", PAGES[page], re.S):
        exec(compile(block, page, "exec"), namespace)
    assert {"robustlr", "training", "multiindex"} & set(namespace)


def test_every_command_has_valid_options():
    commands = re.findall(
        r"^(?:\S*/)?robustlr ((?:train|federate|evaluate|predict|export).*)$",
        "\n".join(PAGES.values()).replace("\\\n", ""),
        re.M,
    )
    assert commands
    for line in commands:
        options = vars(parser().parse_args(shlex.split(line, comments=True)))
        if config := CONFIGS.get(options.pop("command")):
            config(**{name: value for name, value in options.items() if name not in ("out", *OF_THE_JOB)})


def test_every_flag_and_public_name_is_documented():
    pages = PAGES["train.md"], PAGES["federated.md"] + PAGES["privacy.md"]
    for config, text in zip(CONFIGS.values(), pages, strict=True):
        assert [field.name for field in dataclasses.fields(config) if f"`{flag(field.name)}" not in text] == []
    modules = [robustlr, models, data, training, *filter(inspect.ismodule, map(vars(robustlr).get, robustlr.__all__))]
    assert [
        name for module in modules for name in module.__all__ if not re.search(rf"\b{name}\b", PAGES["api.md"])
    ] == []


def test_every_flag_of_evaluate_and_every_check_is_documented():
    flags = [
        flag(name) for name in inspect.signature(training.evaluate_runs).parameters if name not in ("runs", "progress")
    ]
    checks = [field.name for field in dataclasses.fields(robustlr.attacks.Diagnostics)]
    assert [name for name in flags + checks if f"`{name}`" not in PAGES["robustness.md"]] == []


def test_links_resolve():
    for name, text in PAGES.items():
        folder = ROOT if (ROOT / name).exists() else ROOT / "docs"
        assert [t for t in re.findall(r"\]\((?!https?:|#)([^)#]+)", text) if not (folder / t).exists()] == []
        for page, anchor in re.findall(r"\]\((?:docs/)?([\w-]+\.md)?#([^)]+)\)", text):
            headings = re.findall(r"^#+ (.*)", PAGES[page or name], re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (name, page)

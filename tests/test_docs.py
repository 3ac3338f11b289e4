"""The manual's examples run, its references are whole, and what a released manual showed still exists."""

import argparse
import dataclasses
import inspect
import json
import pkgutil
import re
import shlex

import pytest

import robustlr
from robustlr import training
from robustlr.cli._options import parser
from robustlr.options import CoordinateConfig, LinkOptions, SiteConfig
from tests.frameworks import assert_small_and_accurate
from tests.helpers import ROOT
from tests.manual import NOTEBOOK, PAGES, blocks, execute

LONG = "docs/multiindex.md", "docs/deploy.md", "docs/robustness.md", "docs/sites.md"
OF_THE_JOB = "tensorboard", "distributed", "coordinator", "processes", "process_id", *LinkOptions.names()
CONFIGS = {"train": training.Config, "federate": training.FederateConfig, "compress": training.CompressConfig}
CONFIGS |= {"coordinate": CoordinateConfig, "site": SiteConfig}
RELEASED = [
    line.split()
    for line in (ROOT / "tests/released_names.txt").read_text().splitlines()
    if line and not line.startswith("#")
]


def flags_by_command():
    (commands,) = (action.choices for action in parser()._actions if isinstance(action, argparse._SubParsersAction))
    return {
        name: {flag: action for action in command._actions for flag in action.option_strings}
        for name, command in commands.items()
    }


def names_on_the_api_page(extra="robustlr.flower"):
    sections = re.findall(r"^::: (\S+)\n.*?members: \[(.*?)\]", PAGES["docs/api.md"], re.S | re.M)
    return {
        f"{module}.{name}" for module, members in sections if module != extra for name in re.findall(r"\w+", members)
    }


def exists(name, keywords=()):
    """Whether a dotted name can be imported or is a dataclass's field, and takes these keywords."""
    owner, _, last = name.rpartition(".")
    try:
        found = pkgutil.resolve_name(name)
    except AttributeError:
        return last in getattr(pkgutil.resolve_name(owner), "__dataclass_fields__", ())
    return not keywords or set(keywords) <= set(inspect.signature(found).parameters)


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
    namespace = execute(blocks(PAGES[page], "python"), page)
    assert any(inspect.ismodule(value) and value.__name__.startswith("robustlr") for value in namespace.values())
    if page == "docs/adopting.md":  # Its model is Equinox's.
        assert_small_and_accurate(namespace)


def test_every_command_has_valid_options():
    commands = re.findall(
        r"^(?:\S*/)?robustlr ((?:compress|train|federate|coordinate|site|evaluate|predict|export)\b(?! --help).*)$",
        "\n".join(PAGES.values()).replace("\\\n", ""),
        re.M,
    )
    assert commands
    for line in commands:
        options = vars(parser().parse_args(shlex.split(line, comments=True)))
        if config := CONFIGS.get(options.pop("command")):
            config(**{name: value for name, value in options.items() if name not in ("out", *OF_THE_JOB)})


def test_every_flag_has_help_and_the_manual_names_no_other_flag():
    commands = flags_by_command().values()
    assert [flag for flags in commands for flag, action in flags.items() if not action.help] == []
    manual = "\n".join(text for name, text in PAGES.items() if name.startswith(("docs/", "README")))
    assert set(re.findall(r"`(--[a-z][\w-]*)", manual)) - set().union(*commands) == set()


def test_every_check_of_an_evaluation_is_documented():
    checks = [field.name for field in dataclasses.fields(robustlr.attacks.Diagnostics)]
    assert [name for name in checks if f"`{name}`" not in PAGES["docs/robustness.md"]] == []


def test_the_api_page_lists_real_names_and_all_released_ones():
    listed = names_on_the_api_page()
    modules = {name.rpartition(".")[0] for name in listed}
    released = {name for name, *_ in RELEASED if name.rpartition(".")[0] in modules}
    assert [name for name in listed if not exists(name)] == []
    assert released and released - listed == set()


def test_every_released_python_name_exists_with_its_keywords():
    names = [(name, keywords) for name, *keywords in RELEASED if name.startswith("robustlr.")]
    assert names and [name for name, keywords in names if not exists(name, keywords)] == []


def test_every_released_flag_exists_with_its_choices():
    commands, missing = flags_by_command(), []
    lines = [line[1:] for line in RELEASED if line[0] == "robustlr"]
    for command, flag, *choices in lines:
        action = commands[command].get(flag)
        if action is None or not set(choices) <= set(action.choices or choices):
            missing.append((command, flag))
    assert lines and missing == []


def test_the_notebook_is_stored_without_outputs():
    cells = json.loads(NOTEBOOK.read_text(encoding="utf-8"))["cells"]
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


def test_links_resolve():
    broken = []
    for name, text in PAGES.items():
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = (ROOT / name).parent / path if path else ROOT / name
            if not target.exists() or (anchor and anchor not in anchors_in(target)):
                broken.append((name, path, anchor))
    assert broken == []


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

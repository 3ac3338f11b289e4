"""The manual's pages, and the programs in them."""

import re

from tests.helpers import ROOT

NOTEBOOK = ROOT / "docs/small_and_robust.ipynb"
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for pattern in ("*.md", "docs/*.md", "experiments/README.md", "experiments/*/README.md")
    for path in sorted(ROOT.glob(pattern))
}


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


def execute(programs, name):
    """Runs the programs in order, and gives their variables."""
    namespace = {"__name__": __name__}
    for program in programs:
        exec(compile(program, name, "exec"), namespace)
    return namespace

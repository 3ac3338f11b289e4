"""MkDocs hooks: a page of the command line's flags, and plain paths for links that leave the manual."""

import argparse
import re

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

from robustlr.cli import parser

_LINK_OUT_OF_DOCS = re.compile(r"\[([^\]]+)\]\(\.\./([^)#]+)[^)]*\)")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    files.append(File.generated(config, "flags.md", content=_flags_page()))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """The site holds only docs/, so a link to another file of the repository becomes its text and its path."""
    return _LINK_OUT_OF_DOCS.sub(r"\1 (`\2`)", markdown)


def _flags_page() -> str:
    (commands,) = (action.choices for action in parser()._actions if isinstance(action, argparse._SubParsersAction))
    parts = ["# Flags", "This is what `--help` prints for each command. Flags cannot be abbreviated."]
    for name, command in commands.items():
        command.formatter_class = lambda prog: argparse.HelpFormatter(prog, width=90)
        command.color = False  # From Python 3.14, help in a terminal has colour codes.
        parts += [f"## robustlr {name}", f"```text\n{command.format_help()}```"]
    return "\n\n".join(parts)

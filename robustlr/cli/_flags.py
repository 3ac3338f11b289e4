"""Makes flags from the declarations of options."""

import argparse
from collections.abc import Collection
from typing import Any

from robustlr.options import Declaration, Options, declarations, flag


def add_flags(command: argparse.ArgumentParser, *options: type[Options], without: Collection[str] = ()) -> None:
    """Adds a flag for each option. The common ones come first, and the others under their groups' docstrings."""
    sections: dict[str, Any] = {}
    for declared in (declared for each in options for declared in declarations(each) if declared.name not in without):
        title = (declared.group.__doc__ or "").removesuffix(".")
        if not declared.common and title not in sections:
            sections[title] = command.add_argument_group(title)
        section = command if declared.common else sections[title]
        section.add_argument(flag(declared.name), help=declared.help, **_form(declared))


def _form(declared: Declaration) -> dict[str, Any]:
    if declared.kind is bool:
        return {"action": "store_true" if declared.limits.get("switch") else argparse.BooleanOptionalAction}
    if declared.limits.get("radii"):
        return {"type": _radius, "nargs": "+", "metavar": "RADIUS"}
    choices = declared.limits.get("choices")
    metavar = None if choices else {int: "N", float: "X"}.get(declared.kind)
    many = {"nargs": "+", "action": "extend"} if declared.many else {}
    return {"type": declared.kind, "choices": choices, "metavar": metavar, **many}


def _radius(text: str) -> float:
    numerator, slash, denominator = text.partition("/")
    try:
        return float(numerator) / float(denominator if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise argparse.ArgumentTypeError(f"expected a number or a fraction such as 8/255, got {text!r}") from None

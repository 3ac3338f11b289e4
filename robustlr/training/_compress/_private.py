"""A private model stays private under compression only if the data for that is public."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

from robustlr.options import CompressConfig, DataOptions
from robustlr.tasks import data_digest, load_task


class Protection(TypedDict):
    """The guarantee of a run that was compressed, and where its private rows were."""

    terms: dict[str, Any]
    data: list[str]


def check_public(
    config: CompressConfig, description: dict[str, Any], report: dict[str, Any] | None, sources: Sequence[str]
) -> Protection | None:
    """Refuses to compress a private run on data that is not declared public, or that is plainly its own."""
    if not (description["config"]["epsilon"] or description.get("private_data")):
        config.refuse(["public_data"], "is for a run that was trained with --epsilon. Leave it out.")
        return None
    if report is None:
        raise ValueError(f"{config.run!r} is not a finished run. Run the command that made it to the end.")
    private = description.get("private_data") or list(sources)
    problem = f"{config.run!r} is private, and compressing it on its private rows would void its guarantee."
    if not config.data or any(_overlap(config.data, each) for each in private) or _is_a_copy(config, description):
        raise ValueError(f"{problem} Give other inputs that are public as --data, with --public-data.")
    if not config.public_data:
        raise ValueError(f"{problem} If {config.data!r} holds none of them, declare that with --public-data.")
    return Protection(terms=report["privacy"], data=private)


def _overlap(first: str, second: str) -> bool:
    """Whether one source is the other, or a folder that holds it."""
    a, b = (Path(os.path.realpath(name)) for name in (first, second))
    return a.is_relative_to(b) or b.is_relative_to(a)


def _is_a_copy(config: CompressConfig, description: dict[str, Any]) -> bool:
    """Whether the data has the public rows of a run of `train`, and as many private ones."""
    if description["command"] != "train":
        return False
    options = DataOptions.among(description["config"] | {"data": config.data})
    try:
        return bool(data_digest(load_task(options, description)[0], options) == description["data"]["sha256"])
    except ValueError:
        return False

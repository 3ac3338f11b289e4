"""A private model stays private under compression only if the data for that is public."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

from robustlr import simulation
from robustlr.options import CompressConfig, DataOptions, FederateConfig
from robustlr.store import RunFolder, upgraded
from robustlr.tasks import data_digest, load_task


class Protection(TypedDict):
    """The guarantee of a run that was compressed.

    Attributes:
        terms: The `privacy` of its report.
        run: The run.json of the private training, by which its data is recognised.
        places: Where that data may be.
    """

    terms: dict[str, Any]
    run: dict[str, Any]
    places: list[str]


def check_public(config: CompressConfig, folder: RunFolder, sources: Sequence[str]) -> Protection | None:
    """Refuses to compress a private run on data that is not declared public, or that is plainly its own."""
    description, report = folder.read_json("run.json") or {}, folder.read_json("report.json")
    by_sites = description["command"] == "coordinate"  # Its own data is public, and the sites' is out of sight.
    if not (
        description["config"]["epsilon"] or description.get("protection") or (by_sites and report and report["privacy"])
    ):
        config.refuse(["public_data"], "is for a run that was trained with --epsilon. Leave it out.")
        return None
    if report is None:
        raise ValueError(f"{config.run!r} is not a finished run. Run the command that made it to the end.")
    sources = [] if by_sites else sources
    # A relative path was given from somewhere, most likely from here or from a folder that holds the run.
    bases = [Path(), *Path(os.path.realpath(folder.path)).parents]
    places = {os.path.realpath(base / name) for name in sources for base in bases if (base / name).exists()}
    own = Protection(terms=report["privacy"], run=description, places=sorted({*places, *sources}))
    protection: Protection = description.get("protection") or own
    problem = f"{config.run!r} is private, and compressing it on its private rows would void its guarantee."
    is_there = not config.data or any(_overlap(config.data, place) for place in protection["places"])
    if is_there or _is_a_copy(config.data, protection["run"]):
        raise ValueError(f"{problem} Give other inputs that are public as --data, with --public-data.")
    if not config.public_data:
        raise ValueError(f"{problem} If {config.data!r} holds none of them, declare that with --public-data.")
    return protection


def _overlap(first: str, second: str) -> bool:
    """Whether one source is the other, or a folder that holds it."""
    a, b = (Path(os.path.realpath(name)) for name in (first, second))
    return a.is_relative_to(b) or b.is_relative_to(a)


def _is_a_copy(source: str, run: dict[str, Any]) -> bool:
    """Whether `source` has the run's public rows and as many private ones. No run stores more about them."""
    run = upgraded("run.json", run)
    if run["command"] == "coordinate":
        return False
    values = run["config"] | {"data": source}
    try:
        if run["command"] == "federate":
            return bool(simulation.make_plan(FederateConfig(**values), run).digest == run["data"]["sha256"])
        options = DataOptions.among(values)
        return bool(data_digest(load_task(options, run)[0], options) == run["data"]["sha256"])
    except ValueError:
        return False

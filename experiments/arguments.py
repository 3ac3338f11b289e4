"""What --studies and --data mean to the scripts that run studies."""

from collections.abc import Collection, Sequence
from typing import TypeVar

T = TypeVar("T")


def chosen_studies(known: dict[str, T], names: Sequence[str] | None) -> dict[str, T]:
    if unknown := set(names or ()) - set(known):
        raise ValueError(f"--studies must be among {', '.join(known)}; got {', '.join(sorted(unknown))}")
    return {name: known[name] for name in names or known}


def data_sources(entries: Sequence[str], needed: Collection[str]) -> dict[str, str]:
    """Each data set's path, from NAME=PATH entries. If only one is needed, its path will do."""
    sources = {"digits": "digits"}
    for entry in entries:
        name, named, path = entry.partition("=")
        sources |= {name: path} if named else dict.fromkeys(needed if len(needed) == 1 else (), entry)
    if missing := sorted(set(needed) - set(sources)):
        raise ValueError(f"--data must say where the data is: {' '.join(f'{name}=PATH' for name in missing)}")
    return sources

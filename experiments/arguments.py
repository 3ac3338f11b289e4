"""The flags of the scripts that run studies, and what --studies and --data mean."""

import argparse
import contextlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from robustlr.cli import add_host_options, join_if_asked
from robustlr.runtime import in_bucket, retain_freed_memory

T = TypeVar("T")

_IN_TFDS = {name: name for name in ("mnist", "cifar10", "cifar100")}
_IN_TFDS |= {"svhn": "svhn_cropped", "ucmerced": "uc_merced", "imagenet": "imagenet2012"}


@contextlib.contextmanager
def study_arguments(
    argv: Sequence[str] | None,
    description: str | None,
    scales: Collection[str],
    out: str,
    data_help: str = "where each data set is (default: TFDS)",
) -> Iterator[argparse.Namespace]:
    """Sets the process up as the command does. A `ValueError` in the block ends it as a mistake in the flags.

    `passes` says whether each pass over a study may work. The last only reads, and finds what others have finished.
    """
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("--scale", choices=scales, default="cpu")
    parser.add_argument("--data", nargs="+", default=[], metavar="NAME=PATH", help=data_help)
    parser.add_argument("--studies", nargs="+", help="by default all of the scale's")
    parser.add_argument("--tables-only", action="store_true", help="train nothing")
    parser.add_argument("--out", default=out)
    add_host_options(parser)
    arguments = parser.parse_args(argv)
    retain_freed_memory()
    try:
        join_if_asked(vars(arguments))
        if in_bucket(arguments.out):
            raise ValueError("--out must be on a file system, whose locks divide the runs. Mount the bucket")
        arguments.out = Path(arguments.out).expanduser()
        if files := [path for path in (arguments.out, *arguments.out.parents) if path.is_file()]:
            raise ValueError(f"--out must be a folder, and {files[0]} is a file")
        arguments.passes = not arguments.tables_only, False
        yield arguments
    except ValueError as error:
        parser.error(str(error))


def chosen_studies(known: dict[str, T], names: Sequence[str] | None) -> dict[str, T]:
    if unknown := set(names or ()) - set(known):
        raise ValueError(f"--studies must be among {', '.join(known)}; got {', '.join(sorted(unknown))}")
    return {name: known[name] for name in names or known}


def data_sources(entries: Sequence[str], needed: Collection[str]) -> dict[str, str]:
    """Each data set's path, from NAME=PATH entries. If only one is needed, its path will do."""
    sources = {"digits": "digits"} | {name: f"tfds:{known}" for name, known in _IN_TFDS.items()}
    given: dict[str, str] = {}
    for entry in entries:
        name, named, path = entry.partition("=")
        if not named and len(needed) > 1:
            raise ValueError(f"--data must say which set {entry} is: NAME={entry}, for {' or '.join(sorted(needed))}")
        given |= {name: path} if named else dict.fromkeys(needed, entry)
    if (unknown := set(given) - set(sources) - set(needed)) and (fetched := set(needed) - set(given) - {"digits"}):
        raise ValueError(f"--data names {min(unknown)}, and these studies need {', '.join(sorted(fetched))}")
    sources |= given
    if missing := sorted(set(needed) - set(sources)):
        raise ValueError(f"--data must say where the data is: {' '.join(f'{name}=PATH' for name in missing)}")
    return sources

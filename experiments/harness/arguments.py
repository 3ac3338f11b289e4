"""The flags that every script has, and what --studies and --data mean."""

import argparse
import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

_IN_TFDS = {name: name for name in ("mnist", "cifar10", "cifar100")}
_IN_TFDS |= {"svhn": "svhn_cropped", "ucmerced": "uc_merced", "imagenet": "imagenet2012"}


def script_parser(
    description: str | None, scales: Collection[str], out: str, epilog: str = ""
) -> argparse.ArgumentParser:
    """A parser with --scale and --out."""
    parser = argparse.ArgumentParser(description=description, epilog=epilog, allow_abbrev=False)
    parser.add_argument("--scale", choices=scales, default="cpu")
    parser.add_argument("--out", type=_folder, default=out)
    return parser


@contextlib.contextmanager
def parsed(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> Iterator[argparse.Namespace]:
    """The arguments. A `ValueError` in the block ends the script as a mistake in them."""
    try:
        yield parser.parse_args(argv)
    except ValueError as error:
        parser.error(str(error))


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def _folder(text: str) -> Path:
    if "://" in text:
        raise argparse.ArgumentTypeError("must be on a file system, whose locks divide the runs. Mount the bucket")
    folder = Path(text).expanduser()
    if files := [path for path in (folder, *folder.parents) if path.is_file()]:
        raise argparse.ArgumentTypeError(f"must be a folder, and {files[0]} is a file")
    return folder


def chosen_studies(known: Mapping[str, T], names: Sequence[str] | None) -> dict[str, T]:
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

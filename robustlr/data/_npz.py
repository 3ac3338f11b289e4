"""Reads .npz files and folders of shards into named parts, with no interpretation of the arrays."""

import contextlib
import lzma
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from robustlr.data._cells import column_name
from robustlr.data._people import people_of_array, unnamed
from robustlr.data._sizes import check_unzipped, declared_bytes
from robustlr.data._source import PARTS, Shard, data_files, one_part

_LARGEST_EMPTY = 2**24
_DAMAGE = (
    OSError,
    EOFError,
    ValueError,
    RuntimeError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
)


def is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def is_archive_of_arrays(path: Path) -> bool:
    """Whether it is an .npz file under another name."""
    with contextlib.suppress(ValueError), _archive(path) as archive:
        return any(_wanted(None).fullmatch(name) for name in archive.namelist())
    return False


def _wanted(person: str | None) -> re.Pattern[str]:
    stems = "x|y" if person is None else f"x|y|{re.escape(person)}"
    return re.compile(rf"(classes|({stems})(_({'|'.join(PARTS)}))?)(\.npy)?", re.IGNORECASE)


def read_shards(path: Path, person_column: str | None = None) -> list[Shard]:
    """All shards of a file, or of a folder and its `train`, `test` and like subfolders."""
    person = None if person_column is None else column_name(person_column)
    if person is not None and _wanted(None).fullmatch(person):
        raise ValueError(f"--person-column must name an array beside the inputs and labels, got {person!r}.")
    files = data_files(path, is_npz) if path.is_dir() else [(path, set())]
    _check_size(path, [file for file, _ in files], person)
    return [shard for file, parts in files for shard in _read_file(file, parts, path, person)]


def _read_file(path: Path, parts: set[str], source: Path, person: str | None) -> list[Shard]:
    arrays, names = read_arrays(path, person)
    part = one_part(path, parts) if "x" in arrays else None
    shards = []
    for suffix, named in [("", part), *((f"_{word}", named) for word, named in PARTS.items())]:
        x, y = arrays.get(f"x{suffix}"), arrays.get(f"y{suffix}")
        if x is not None and y is not None:
            origin = f"x{suffix} and y{suffix} of {str(path)!r}"
            told_by = path.relative_to(source).as_posix() if named and not suffix else None
            shard = Shard(named, x, y, origin, arrays.get("classes"), told_by=told_by)
            shards.append(shard if person is None else _with_people(shard, arrays, person + suffix, path))
        elif x is not None or y is not None:
            raise ValueError(f"{str(path)!r} must hold both x{suffix} and y{suffix}, got {', '.join(names)}.")
    if not shards:
        raise ValueError(
            f"{str(path)!r} must hold the arrays x and y, or x_train, y_train, x_test and y_test; "
            f"got {', '.join(names) or 'none'}."
        )
    return shards


def _with_people(shard: Shard, arrays: dict[str, np.ndarray], name: str, path: Path) -> Shard:
    """Held-out arrays need not name theirs."""
    rows = len(np.atleast_1d(shard.y))
    if (values := arrays.get(name)) is None and shard.part not in (None, "train"):
        return shard._replace(people=unnamed(rows))
    if values is None or values.shape not in ((rows,), (rows, 1)) or values.dtype.kind not in "iufSU":
        found = "none" if values is None else f"{values.dtype} of shape {values.shape}"
        raise ValueError(
            f"--person-column needs the array {name} in {str(path)!r}, with a number or a name for each of the "
            f"{rows:,} examples; got {found}."
        )
    return shard._replace(people=people_of_array(values.ravel(), f"{name} of {str(path)!r}"))


def read_arrays(path: Path, person: str | None = None) -> tuple[dict[str, np.ndarray], list[str]]:
    """The arrays that we use, by lower-case name, and the names of all."""
    _check_size(path, [path], person)
    with _archive(path) as archive:
        names = {member: member.filename.removesuffix(".npy") for member in archive.infolist()}
        wanted = _wanted(person)
        arrays = {name.lower(): _array(archive, member) for member, name in names.items() if wanted.fullmatch(name)}
        return arrays, list(names.values())


def _check_size(source: Path, files: Sequence[Path], person: str | None = None) -> None:
    """By the archives' own lists, beyond which no member is read."""
    size = stored = 0
    for file in files:
        with _archive(file) as archive:
            members = [member for member in archive.infolist() if _wanted(person).fullmatch(member.filename)]
            size += sum(member.file_size for member in members)
            stored += sum(member.compress_size for member in members)
    check_unzipped(f"The arrays of {str(source)!r}", size, stored)


def _array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    npy = np.lib.format
    with archive.open(member) as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        # An empty array is refused later, with its shape.
        room = member.file_size if all(shape) else _LARGEST_EMPTY
        if not dtype.hasobject and declared_bytes(shape, dtype.itemsize) > room:
            raise ValueError(f"{member.filename} has {member.file_size:,} bytes, too few for its shape {shape}")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


@contextlib.contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise zipfile.BadZipFile("it is not a complete .npz archive")
            with zipfile.ZipFile(file) as archive:
                yield archive
    except _DAMAGE as error:
        reason = "it holds Python objects, and pickles are never loaded" if "pickle" in str(error) else error
        raise ValueError(
            f"Cannot read {str(path)!r}: {reason}. Copy it again, or write plain arrays with numpy.savez."
        ) from None

"""Turns a source of data into a checked `Dataset`."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from robustlr._checks import check_choice, check_integer, check_number
from robustlr.data._assemble import divided
from robustlr.data._dataset import Dataset
from robustlr.data._features import read_features
from robustlr.data._folders import read_folder
from robustlr.data._idx import is_idx, read_idx
from robustlr.data._listed import Listed, listed_by, listed_in
from robustlr.data._listing import Listing, list_pictures
from robustlr.data._lookup import are_stores
from robustlr.data._npz import is_archive_of_arrays, is_npz, read_shards
from robustlr.data._picture_files import SUFFIXES
from robustlr.data._pictures import LARGEST_SIDE, crops
from robustlr.data._source import Reading, Shard, data_files, discreetly
from robustlr.data._tables import table_kind
from robustlr.data._tfds import PREFIX, read_tfds
from robustlr.options import MARKS
from robustlr.runtime import as_path

_SOURCES = (
    "'digits', tfds:NAME, an .npz file, a table (.csv, .tsv, .txt, .xlsx, .parquet, .json or .jsonl), or a folder of "
    "those, of IDX files or of pictures"
)
_WORKBOOKS = {".xls", ".xlsb", ".ods", ".numbers"}
_ARCHIVES = {".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".7z", ".rar"}


def load(
    source: str | os.PathLike[str],
    *,
    validation: float = 0.1,
    seed: int = 0,
    image_size: int | None = None,
    stream: bool | None = None,
    label: str | None = None,
    ignore: str | Sequence[str] | None = None,
    include: str | Sequence[str] | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    person_column: str | None = None,
    regression: bool = False,
) -> Dataset:
    """Reads labelled data.

    Parts that the source names are used as they are. Otherwise a fifth of each class becomes the test
    split, and `validation` of the rest the validation split.

    Args:
        source: `"digits"` for scikit-learn's 8 x 8 digits; `"tfds:NAME"`; an .npz file or a table, or a folder of
            them; a folder of IDX files; or one of pictures, with a subfolder for each class or a table of their names
            and labels.
        validation: The share of the training examples to hold out.
        seed: Decides the random splits.
        image_size: The side that pictures are scaled to, whole. By default their own, up to 128.
        stream: Whether pictures stay on disk until they are used. By default those of over 2 GiB, decoded.
        label: The target's column. By default `label`.
        ignore: Columns that are no features.
        include: Columns that are features although they look like identifiers.
        decimal: `"point"` or `"comma"`, for a table whose numbers could be read with either.
        encoding: That of a text table, such as `"cp1250"`. By default it is detected.
        person_column: The column or array that names each example's person. It is no feature. The splits then take
            shares of the people, and have `people` for `privacy.gradient`.
        regression: Whether the target of a table or of arrays is a quantity, and not classes.

    Raises:
        ValueError: If a file is missing or damaged, or its arrays are not labelled examples.

    Examples:
        >>> from robustlr import data
        >>> digits = data.load("digits")
        >>> digits.input_shape, len(digits.classes), len(digits.test)
        ((8, 8, 1), 10, 359)
    """
    check_number("validation", validation, below=1)
    check_integer("seed", seed, low=0)
    if decimal is not None:
        check_choice("decimal", decimal, MARKS)
    columns = label, _names(ignore), _names(include)
    reading = Reading(image_size, stream, *columns, decimal, encoding, person_column, quantity=bool(regression))
    return divided(source, read_source(source, reading), validation, seed, quantity=reading.quantity)


def _names(columns: str | Sequence[str] | None) -> tuple[str, ...] | None:
    return None if columns is None else (columns,) if isinstance(columns, str) else tuple(columns)


def read_source(source: str | os.PathLike[str], reading: Reading) -> list[Shard]:
    with discreetly(reading.public):
        return _read(source, reading)


def _read(source: str | os.PathLike[str], reading: Reading) -> list[Shard]:
    if reading.image_size is not None:
        check_integer("--image-size", reading.image_size)
        check_number("--image-size", reading.image_size, below=LARGEST_SIDE + 1)
    if source == "digits":
        from sklearn.datasets import load_digits  # Slow to import.

        digits = load_digits()
        return _as_arrays("digits", lambda: [Shard(None, digits.images / 16, digits.target, "digits", None)], reading)
    if isinstance(source, str) and source.startswith(PREFIX):
        return read_tfds(source.removeprefix(PREFIX), reading)
    if not exists(source):
        raise ValueError(f"data must be {_SOURCES}; {str(source)!r} does not exist.")
    path = as_path(source)
    if path.is_dir():
        if not (archives := data_files(path, is_npz)) or _are_strays(path, archives):
            if data_files(path, is_idx):
                return _as_arrays("IDX files", lambda: read_idx(path), reading)
            return _read_pictures_or_tables(path, reading)
    elif table_kind(path):
        return _read_pictures_or_tables(path, reading)
    elif not is_npz(path) and not is_archive_of_arrays(path):
        raise ValueError(f"data must be {_SOURCES}; {str(source)!r} is none of those.{_advice(path)}")
    return _as_arrays("arrays", lambda: read_shards(path, reading.person_column), reading, "person_column")


def holds_pictures(source: str, reading: Reading) -> bool:
    """Whether a source with tables in it is read as pictures, and so holds no text to learn from."""
    listed = _listed(path := as_path(source), reading)
    return bool(listed.examples) or _are_filed(path, listed.listing, reading)


def _advice(path: Path) -> str:
    if is_idx(path) or path.suffix.lower() in SUFFIXES:
        return " Name the folder that holds all the data."
    if path.suffix.lower() in _WORKBOOKS:
        return " Save this workbook as .xlsx or CSV."
    return " Unpack it first." if path.suffix.lower() in _ARCHIVES else ""


def _as_arrays(what: str, reader: Callable[[], list[Shard]], reading: Reading, *taken: str) -> list[Shard]:
    """Arrays are taken as they are, so the public rows have nothing to decide."""
    reading.check_only(what, *taken)
    shards = reader()
    if reading.public:
        reading.public([shard.part for shard in shards for _ in range(len(np.atleast_1d(shard.y)))], None)
    return shards


def exists(source: str | os.PathLike[str]) -> bool:
    """Whether `source` is a name or a path at which to look."""
    name = os.fspath(source)
    return name == "digits" or name.startswith(PREFIX) or (bool(name) and as_path(name).exists())


def _are_strays(folder: Path, archives: list[tuple[Path, set[str]]]) -> bool:
    """Whether these .npz files hold no examples, and lie beside pictures that may have labels."""
    if any(is_archive_of_arrays(file) for file, _ in archives):
        return False
    pictures = list_pictures(folder).pictures
    return _in_several_folders(pictures) or bool(pictures and _tables(folder))


def _read_pictures_or_tables(path: Path, reading: Reading) -> list[Shard]:
    if (listed := _listed(path, reading)).examples:
        return listed.read(reading)
    if _are_filed(path, listed.listing, reading):
        return read_folder(listed.listing, reading)
    if not (tables := _tables(path)):
        listed.listing.check_none_is_lost()
        raise ValueError(f"The data folder {str(path)!r} holds no .npz file, IDX file, table or picture.")
    return [shard._replace(notes=shard.notes + listed.notes) for shard in read_features(tables, reading)]


def _listed(path: Path, reading: Reading) -> Listed:
    """A stored run's source stays of the kind that it was."""
    if (reading.stored or {}).get("kind") == "table":
        return Listed(Listing(path, [], []), [])
    if not path.is_dir():
        return listed_by(path, reading)
    listing = list_pictures(path)
    if not listing.pictures or (crops(reading.stored) and _in_several_folders(listing.pictures)):
        return Listed(listing, [])
    return listed_in(listing, reading)


def _are_filed(path: Path, listing: Listing, reading: Reading) -> bool:
    """Whether a folder's pictures are to have its subfolders as classes. Tables may have some plots beside them."""
    if not path.is_dir() or not listing.pictures:
        return False
    if not any(table_kind(file) != "txt" for file, _ in _tables(path)):
        return True
    folders = {os.path.dirname(name) for name in listing.pictures} - {""}
    return len(folders) > 1 and (crops(reading.stored) or not are_stores(folders))


def _tables(path: Path) -> list[tuple[Path, set[str]]]:
    return data_files(path, lambda file: table_kind(file) is not None) if path.is_dir() else [(path, set())]


def _in_several_folders(pictures: list[str]) -> bool:
    return len({os.path.dirname(name) for name in pictures} - {""}) > 1

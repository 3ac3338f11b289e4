"""Reads pictures whose labels are in a table beside them."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from robustlr.data._folders import Example, class_folders, left_out, named_as_splits, picture_shards
from robustlr.data._labels import plain_label
from robustlr.data._listing import Listing, suffix
from robustlr.data._lists import PictureList, as_list, is_mark, label_columns
from robustlr.data._lookup import Lookup, are_stores, folder_part, part_told, pictures_near
from robustlr.data._people import check_is_unused, read_people
from robustlr.data._picture_files import SUFFIXES
from robustlr.data._source import PARTS, Reading, Shard, natural, some
from robustlr.data._tables import table_kind
from robustlr.data._targets import check_are_classes

_MOST_TABLES = 64
_OF_LABELS = re.compile(r"label|metadata|annotation|classes", re.IGNORECASE)
_OF_ANSWERS = re.compile(r"submi(ssion|t)|predictions", re.IGNORECASE)
_FEW_COLUMNS = 3


class Listed(NamedTuple):
    """The pictures that a source's tables label. With no `examples` the source is of another kind, and `notes` hold."""

    listing: Listing
    examples: list[Example]
    notes: tuple[str, ...] = ()

    def read(self, reading: Reading) -> list[Shard]:
        taken = "image_size", "stream", "label", "ignore", "encoding", "person_column"
        reading.check_only("pictures beside a table", *taken)
        return picture_shards(self.listing.folder, self.examples, reading, self.notes)


class _Row(NamedTuple):
    """An example whose `name` is still its cell, and the pictures that it may be."""

    example: Example
    pictures: list[str]


def listed_by(table: Path, reading: Reading) -> Listed:
    """For a source that is the table itself. Its own name then tells no split."""
    if not (listing := pictures_near(table)).pictures:
        return Listed(listing, [])
    lookup, beside = Lookup(listing.pictures), listing.folder in (table.parent, table.absolute().parent)
    found = as_list(table, table.name if beside else f"{table.parent.name}/{table.name}", lookup, reading)
    if found is None or _are_features([found], listing, reading, least=2):
        return _unlisted(listing, [found] if found else [], reading)
    return _checked(listing, _rows([found], lookup, reading, named=True), reading)


def listed_in(listing: Listing, reading: Reading) -> Listed:
    """For a folder. Folders of classes keep their say, unless a table of labels says more."""
    if not (tables := _tables(listing)):
        return Listed(listing, [])
    lookup, filed = Lookup(listing.pictures), _filed(listing)
    lists = _lists(listing.folder, tables, lookup, reading, needed=not filed)
    if lists and all(2 * len(each.sample & filed.keys()) <= len(each.sample) for each in lists):
        filed = {}  # The tables are about other pictures.
    if filed and not reading.names_columns:
        lists = [each for each in lists if _is_of_labels(each, len(filed))]
    if not lists or (not filed and _are_features(lists, listing, reading, least=1 + _FEW_COLUMNS)):
        return _unlisted(listing, lists, reading)
    rows = _rows(lists, lookup, reading, named=False)
    if filed and not reading.names_columns and _folders_suffice(rows, filed, reading):
        return Listed(listing, [])
    listed = _checked(listing, rows, reading)
    note = f"The labels are those of {lists[0].name}, and not the folders' names."
    return listed._replace(notes=(note, *listed.notes)) if filed and not reading.public else listed


def _is_of_labels(listed: PictureList, pictures: int) -> bool:
    """A table of results, boxes or other facts may have such a column too, so its name or length must tell."""
    name, label = listed.name.rpartition("/")[2].lower(), listed.known_label()
    if label and (part_told(name) or "label" in name):
        return True
    whole = len(listed.table) == pictures and not re.search("result|pred|output", name)
    return label == "label" and (whole or name.startswith("metadata."))


def _tables(listing: Listing) -> list[str]:
    """Not a picture's own notes, nor a competition's form for answers."""
    stems = {os.path.splitext(name.rpartition("/")[2])[0] for name in listing.pictures}
    tables = []
    for name, path in ((name, Path(name)) for name in listing.others):
        own = not _is_expected(name) and {path.stem, Path(path.stem).stem} & stems
        if table_kind(path) and not own and not _OF_ANSWERS.search(path.name):
            tables.append(name)
    return sorted(tables, key=lambda name: (not _is_expected(name), name.count("/"), natural(name)))


def _is_expected(table: str) -> bool:
    name = table.rpartition("/")[2]
    return suffix(name) not in (".txt", ".json") and bool(part_told(name) or _OF_LABELS.search(name))


def _lists(folder: Path, tables: list[str], lookup: Lookup, reading: Reading, *, needed: bool) -> list[PictureList]:
    """A file that is no table, such as a README.txt, is passed over, unless labels are `needed` and may be in it."""
    lists: list[PictureList | None] = []
    for place, name in enumerate(tables):
        if place >= _MOST_TABLES:
            if any(lists) and _is_expected(name):
                raise ValueError(f"{str(folder)!r} has over {_MOST_TABLES} tables of labels. Join them.")
            break
        try:
            lists.append(as_list(folder / name, name, lookup, reading))
        except ValueError:
            if needed and _is_expected(name):
                raise
    # Of one table in two formats, either will do.
    return list({os.path.splitext(each.name.removesuffix(".gz"))[0]: each for each in lists if each}.values())


def _filed(listing: Listing) -> dict[str, Example]:
    """The pictures by name, if their folders could be classes."""
    try:
        examples = class_folders(listing.folder, listing.pictures)
    except ValueError:
        return {}
    classes = {example.label for example in examples}
    if len(classes) < 2 or named_as_splits(classes) or are_stores(classes):
        return {}
    return {example.name: example for example in examples}


def _are_features(lists: list[PictureList], listing: Listing, reading: Reading, *, least: int) -> bool:
    """Whether a table of at least that many columns is the data, and pictures merely share its rows' numbers."""
    if reading.image_size is not None or reading.stream is not None or (reading.stored or {}).get("kind") == "picture":
        return False
    split = any(folder_part(folder)[0] for folder in set(map(os.path.dirname, listing.pictures)))
    return not split and lists[0].numbered and len(lists[0].others) >= least


def _unlisted(listing: Listing, lists: list[PictureList], reading: Reading) -> Listed:
    note = "Pictures beside the table have its rows' numbers. To learn from them instead, give --image-size."
    return Listed(listing, [], (note,) if lists and not reading.public else ())


def _rows(lists: list[PictureList], lookup: Lookup, reading: Reading, *, named: bool) -> list[_Row]:
    columns, rows = label_columns(lists, reading.label), list[_Row]()
    for each in lists:
        if suffix(each.names) in SUFFIXES or lookup.candidates(each.names, each.home, each.part):
            raise ValueError(f"{str(each.table.path)!r} has no header. Add a first line, such as image,label.")
        if not set(columns) <= set(each.table.columns):
            continue
        people = _people(each, columns, reading, None if named or each.splits else each.part)
        cells = zip(each.texts(each.names), _labels(each, columns), _parts(each), people, strict=True)
        tellers = each.texts(each.splits) if each.splits else [each.name] * len(each.table)
        for row, (cell, label, part, person) in enumerate(cells):
            told = part if each.splits or not named else None
            example = Example(cell, label, told, tellers[row] if told else None, each.place(row), person)
            rows.append(_Row(example, lookup.candidates(cell, each.home, part)))
    check_are_classes(lists[0].table, columns[0], sorted({plain_label(row.example.label) for row in rows}))
    return _without_unlabelled(_with_folders_parts(rows))


def _people(listed: PictureList, labels: list[str], reading: Reading, part: str | None) -> list[str | None]:
    if reading.person_column is None:
        return [None] * len(listed.table)
    check_is_unused(reading.person_column, labels)
    return read_people([listed.table], reading.person_column, [part])[0].tolist()


def _parts(listed: PictureList) -> list[str | None]:
    if listed.splits is None:
        return [listed.part] * len(listed.table)
    parts = [PARTS.get(cell.lower()) for cell in listed.texts(listed.splits)]
    if None in parts:
        raise ValueError(f"{listed.place(parts.index(None))}: {listed.splits} must be train, val or test. Mend it.")
    return parts


def _labels(listed: PictureList, columns: list[str]) -> list[str]:
    """Of one column, or of one for each class with a 1 in the right one."""
    if len(columns) == 1:
        return listed.texts(columns[0])
    labels = []
    for row, marks in enumerate(zip(*map(listed.texts, columns), strict=True)):
        marked = [name for name, mark in zip(columns, marks, strict=True) if mark.startswith("1")]
        if any(marks) and (len(marked) != 1 or not all(map(is_mark, marks))):
            raise ValueError(
                f"{listed.place(row)}: one of {some(columns)} must be 1 and the others 0, as a picture has one class. "
                "Mend the row, or name one column with --label."
            )
        labels.append(marked[0] if marked else "")
    return labels


def _with_folders_parts(rows: list[_Row]) -> list[_Row]:
    """Where no table tells the parts, the pictures' folders may."""
    if any(row.example.part for row in rows):
        return rows
    folders = [os.path.dirname(row.pictures[0]) if row.pictures else "" for row in rows]
    told = {folder: folder_part(folder) for folder in set(folders)}
    parts = {part for part, _ in told.values()}
    if None in parts or "train" not in parts:
        return rows
    return [
        _Row(row.example._replace(part=told[folder][0], told_by=told[folder][1]), row.pictures)
        for row, folder in zip(rows, folders, strict=True)
    ]


def _without_unlabelled(rows: list[_Row]) -> list[_Row]:
    """A competition's test part has no labels, or one placeholder for all."""
    labels = [row.example.label for row in rows if row.example.part == "test"]
    secret = len(set(labels)) == 1 and (len(labels) > 1 or not labels[0]) and len(labels) < len(rows)
    return [row for row in rows if row.example.part != "test"] if secret else rows


def _folders_suffice(rows: list[_Row], filed: dict[str, Example], reading: Reading) -> bool:
    """Whether the table divides the pictures just as their folders do."""
    pairs = [
        (row.example, filed[row.pictures[0]]) for row in rows if len(row.pictures) == 1 and row.pictures[0] in filed
    ]
    if any(listed.part not in (None, own.part or "train") for listed, own in pairs):
        return False
    classes = {(plain_label(listed.label), own.label) for listed, own in pairs}
    agree = len(classes) == len({label for label, _ in classes}) == len({folder for _, folder in classes})
    if not agree and reading.public:  # One private row must not decide which of them names the classes.
        raise ValueError(
            "The table's labels differ from the pictures' folders. To use the table, name its column with --label; "
            "to use the folders, move it away."
        )
    return agree


def _checked(listing: Listing, rows: list[_Row], reading: Reading) -> Listed:
    """Each row must have a picture of its own. They come in the pictures' order, however the table is sorted."""
    if missing := [row.example for row in rows if not row.pictures]:
        listing.check_none_is_lost()
        raise ValueError(
            f"{missing[0].place}: {str(listing.folder)!r} has no picture {missing[0].name!r:.80}. {len(missing):,} of "
            f"{len(rows):,} rows lack theirs. Add the pictures, or remove the rows."
        )
    examples: dict[str, Example] = {}
    for example, (picture, *more) in rows:
        if more:
            raise ValueError(
                f"{example.place}: {example.name!r:.80} may be {picture!r} or {more[0]!r}. Put its path in the table."
            )
        if picture in examples:
            raise ValueError(
                f"{example.place}: {picture!r} is also listed at {examples[picture].place}. Each picture needs one "
                "row and one class. Remove the other, or give one table as --data."
            )
        examples[picture] = example._replace(name=picture)
    notes = left_out([name for name in listing.pictures if name not in examples], "as no table labels them", reading)
    return Listed(listing, [examples[name] for name in listing.pictures if name in examples], notes)

"""Chooses which columns of labelled tables are features, and of what kind. Under a budget, public rows alone do."""

from collections.abc import Sequence

import numpy as np

from robustlr.data._cells import column_name
from robustlr.data._dataset import TEST_SHARE
from robustlr.data._identifiers import is_identifier
from robustlr.data._inputs import MOST_CATEGORIES, Feature, category, is_words, starts, words_in
from robustlr.data._labels import LONGEST_LABEL
from robustlr.data._marks import Survey, columns_with_values, has_groups, only_mark
from robustlr.data._source import Reading, some
from robustlr.data._table_files import columns_of
from robustlr.data._tables import Table, check_has

Surveys = list[dict[str, Survey]]  # For each table, by column.


def choose_columns(
    first: Table,
    tables: list[Table],
    public: list[np.ndarray] | None,
    typical: list[np.ndarray],
    label: str,
    reading: Reading,
) -> tuple[list[str], list[str]]:
    """Those that are features, judged by the `typical` rows of each table, and notes on the others."""
    ignored, included = (set(map(column_name, names or ())) for names in (reading.ignore, reading.include))
    for name in sorted(ignored | included):
        check_has(first, name)
    if both := included & {label, *ignored}:
        raise ValueError(f"--include names {min(both)!r}, which is the target or is given to --ignore. Leave one out.")
    if reading.person_column is not None:
        ignored.add(column_name(reading.person_column))
    total = _total_rows(tables, public, reading)
    names = [name for name in columns_of(first, tables, public) if name != label and name not in ignored]
    ids = [name for name in names if name not in included and is_identifier(name, tables, typical, total)]
    names = [name for name in names if name not in ids]
    used = set().union(*(columns_with_values(table, names, rows) for table, rows in zip(tables, typical, strict=True)))
    notes = [f"Left out, as identifiers: {some(ids, 8)}. --include keeps one."] * bool(ids)
    if empty := [name for name in names if name not in used]:
        notes.append(f"Left out, as empty: {some(empty, 8)}.")
    if not used:
        had = f"{', '.join(first.columns):.200}"
        raise ValueError(" ".join([f"{str(first.path)!r} has no column to learn from, only {had}.", *notes]))
    return [name for name in names if name in used], notes


def _total_rows(tables: list[Table], public: list[np.ndarray] | None, reading: Reading) -> int:
    """A guarantee for people hides the number of rows, so the public ones are then taken to be the usual share."""
    if public is None or reading.person_column is None:
        return sum(map(len, tables))
    return round(sum(map(np.count_nonzero, public)) / TEST_SHARE)


def choose_features(
    tables: list[Table], names: list[str], shown: Surveys, public: list[np.ndarray] | None, reading: Reading
) -> list[Feature]:
    """A column is of numbers if most of its values are."""
    words = [name for name in names if sum(2 * each[name].numbers - each[name].filled for each in shown) <= 0]
    masks = public or [np.ones(len(table), bool) for table in tables]
    categories = _categories(tables, words, masks, _total_rows(tables, public, reading))
    usual = only_mark([each[name] for each in shown for name in names if name not in categories])
    features: list[Feature] = []
    for name in names:
        if name in categories:
            features.append({"name": name, "categories": sorted(categories[name])})
            continue
        surveys = [each[name] for each in shown]
        mark = reading.decimal or only_mark(surveys) or (usual if any(each.doubts for each in surveys) else None)
        features.append({"name": name, "decimal": mark, "grouped": mark is not None and has_groups(surveys, mark)})
    return features


def _categories(tables: list[Table], names: list[str], masks: list[np.ndarray], total: int) -> dict[str, set[str]]:
    """Words must repeat, in the `total` rows and in those of the `masks`."""
    repeating = min(total // 2, 9 * sum(map(np.count_nonzero, masks)) // 10)
    most, found = min(MOST_CATEGORIES, max(repeating, 8)), [set[str]() for _ in names]
    for table, rows in zip(tables, masks, strict=True):
        for span, block in table.blocks(names) if rows.any() else ():
            for column, text in words_in(block, rows[span])[0]:
                found[column].add(word := category(text))
                if len(found[column]) > most or len(word) > LONGEST_LABEL:
                    problem = f"over {most} different texts" if len(word) <= LONGEST_LABEL else "very long texts"
                    raise ValueError(
                        f"{str(table.path)!r}: the column {names[column]:.60} has {problem}, such as {text!r:.40}, so "
                        "they are no categories. Leave it out with --ignore, or turn it into numbers. To learn "
                        "from that text alone, name it with --text."
                    )
    return dict(zip(names, found, strict=True))


def add_fills(features: list[Feature], xs: list[np.ndarray], typical: Sequence[np.ndarray]) -> None:
    """Every column of numbers gets its median, as the rows to predict may have gaps where these have none."""
    for feature, place in zip(features, starts(features), strict=False):
        if not is_words(feature):
            values = np.concatenate([x[:, place][rows] for x, rows in zip(xs, typical, strict=True)])
            if len(values := values[~np.isnan(values)]):
                middle = (len(values) - 1) // 2  # The lower of two, so that a column of 0 and 1 is filled with one.
                values.partition(middle)
                feature["fill"] = float(values[middle])

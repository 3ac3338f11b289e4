"""A column of people: how their names are read, that it is no feature, and that splits keep them whole."""

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from robustlr import data
from robustlr.data import Columns, Split, hold_out, read_texts, text_pool
from tests.helpers import load_data

PRIVATE = {"epsilon": 1, "public_split": True, "person_column": "who", "validation": 0.2}
PEOPLE = np.repeat(np.arange(40), 1 + np.arange(40) % 4)
LABELS = np.arange(len(PEOPLE)) % 2


def table(path, names, **columns):
    rows = {"x": np.arange(len(names)), "who": names, "label": np.arange(len(names)) % 2}
    pd.DataFrame(rows | columns).to_csv(path, index=False)
    return str(path)


def features(folder, people=PEOPLE):
    return table(folder / "rows.csv", [f"p{person}" for person in people], x=people)


def arrays(folder, people=PEOPLE):
    np.savez(folder / "rows.npz", x=people[:, None], y=np.arange(len(people)) % 2, Who=people)
    return str(folder / "rows.npz")


def pictures(folder, people=PEOPLE):
    """They lie in folders of classes too, which alone would tell no people."""
    names = [f"{'ab'[row % 2]}/{row}.png" for row in range(len(people))]
    for name, person in zip(names, people, strict=True):
        (folder / name).parent.mkdir(exist_ok=True)
        Image.new("L", (2, 2), int(person)).save(folder / name)
    pd.DataFrame({"who": people, "file": names, "kind": [name[0] for name in names]}).to_csv(folder / "labels.csv")
    return str(folder)


def members(dataset):
    """Each split's people, as the inputs of the sources above tell them."""
    splits = dataset.train, dataset.validation, dataset.test
    return [split.x.reshape(len(split), -1)[:, 0].astype(int).tolist() for split in splits]


SOURCES = pytest.mark.parametrize("write", [features, arrays, pictures])


@SOURCES
def test_splits_take_shares_of_the_people_who_are_no_feature(write, tmp_path):
    dataset = data.load(write(tmp_path), person_column="WHO", validation=0.25)
    found = members(dataset)
    assert [len(set(own)) for own in found] == [24, 8, 8] and sorted(np.concatenate(found)) == PEOPLE.tolist()
    assert len(set(zip(found[0], dataset.train.people.tolist(), strict=True))) == len(set(dataset.train.people)) == 24
    assert dataset.input_shape == ((2, 2, 3) if write is pictures else (1,)) and len(dataset.classes) == 2


@SOURCES
def test_under_a_budget_a_person_s_split_depends_on_nobody_else(write, tmp_path):
    before = list(map(set, members(load_data(write(tmp_path), PRIVATE))))
    assert sum(map(len, before)) == 40 and all(before)
    gone, busy = sorted(before[0])[:2]
    others = np.r_[[busy] * 30, PEOPLE[gone != PEOPLE][::-1]]
    assert list(map(set, members(load_data(write(tmp_path, others), PRIVATE)))) == [own - {gone} for own in before]


@given(st.integers(0, 2**32 - 1), st.floats(0, 0.9))
def test_holding_people_out_leaves_every_class_to_train_on(seed, share):
    rng = np.random.default_rng(seed)
    people, y = rng.integers(0, 20, 50), rng.geometric(0.5, 50)
    rest, held = hold_out(Split(np.arange(50), y, people), share, rng)
    count, classes = len(set(people)), len(set(y))
    assert set(rest.y) == set(y) and not set(people[rest.x]) & set(people[held.x]) and len(rest) + len(held) == 50
    assert min(round(share * count), count - classes) <= len(set(held.people)) <= round(share * count)


def names_in(path):
    return text_pool([str(path)], Columns(text=("x",), person="who")).columns["person"].tolist()


def test_spellings_that_are_surely_one_person_are_one(tmp_path):
    book = openpyxl.Workbook()
    typed = [7, 7.0, " 7 ", "7.0", "7,0", "Zo\u00eb  Na", "\u200bZoe\u0308\u00a0Na ", "Na", 2**53 - 1, "1-23", "12-3"]
    for row in [("x", " Who", "label"), *(("a", name, n % 2) for n, name in enumerate(typed))]:
        book.active.append(row)
    book.save(tmp_path / "rows.xlsx")
    assert names_in(tmp_path / "rows.xlsx") == [*"77777", *["Zo\u00eb Na"] * 2, "Na", str(2**53 - 1), "1-23", "12-3"]
    hexadecimal = ["1234e567", "4321e567", "1e3", "1000", "1.1", "1.10", "1.01", "0a01", "00a1"]
    assert names_in(table(tmp_path / "rows.csv", hexadecimal)) == hexadecimal


@pytest.mark.parametrize(
    "cell", ["", "  ", "\u200b", "NA", "#N/A", "null", "-", "Unknown", "bo\x1b", "1.23457E+11", "1.000"]
)
def test_a_cell_that_names_nobody_is_refused_with_its_line(cell, tmp_path):
    with pytest.raises(ValueError, match=r"line 3: who must be .*person"):
        names_in(table(tmp_path / "rows.csv", ["ann", cell, "bo"]))


TWINS = "Ann ann", "7 007", "1234 1,234", "a-b a_b", "O'Dea O\u2019Dea", "07 '07", "P-007 P7", "Jos\u00e9 Jose"


@pytest.mark.parametrize("twins", [pair.split() for pair in TWINS])
def test_names_that_may_be_one_person_s_are_refused_even_across_files(twins, tmp_path):
    for part, name in zip(("train", "test"), twins, strict=True):
        table(tmp_path / f"{part}.csv", [name, part, name])
    for read in (names_in, lambda path: data.load(path, person_column="who")):
        with pytest.raises(ValueError, match="has both .* Spell each person in one way"):
            read(tmp_path)


def test_a_held_out_file_shares_no_person_and_need_not_name_any(tmp_path):
    table(tmp_path / "train.csv", ["ann", "bo", "cy", "7"])
    table(tmp_path / "test.csv", ["di", "7.0"])
    for read in (names_in, lambda path: load_data(str(path), PRIVATE)):
        with pytest.raises(ValueError, match="'7' has both test and train rows"):
            read(tmp_path)
    (tmp_path / "test.csv").write_text("x,label\n1,0\n2,1\n")
    assert data.load(tmp_path, person_column="who", validation=0).train.people.tolist() == [2, 3, 4, 1]
    (tmp_path / "test.csv").replace(tmp_path / "train-2.csv")
    with pytest.raises(ValueError, match=r"train-2\.csv' has no column 'who'"):
        data.load(tmp_path, person_column="who")


def test_the_only_other_column_is_the_text(tmp_path):
    source = table(tmp_path / "rows.csv", ["ann", "bo"], x=["a good film", "a bad film"])
    assert read_texts(source, Columns(person="who"), labelled=True).names == {"label": "label", "text": "x"}
    assert data.holds_only_text(source, Columns(person="who")) and not data.holds_only_text(source, Columns())
    with pytest.raises(ValueError, match="is the target or an input"):
        read_texts(source, Columns(text=("Who",), person="who"), labelled=True)
    (tmp_path / "plain.txt").write_text("Once upon a time\nthere was a line\n")
    with pytest.raises(ValueError, match="cannot be read from plain text"):
        read_texts(str(tmp_path / "plain.txt"), Columns(person="who"), labelled=False)


def test_a_person_s_rows_do_not_decide_which_columns_are_features(tmp_path):
    """Whether numbers with gaps count rows is otherwise judged by the number of all rows."""
    table(tmp_path / "test.csv", [f"t{n}" for n in range(8)], x=[3, 1] * 4, lot_no=40 * np.arange(8))

    def kept(rows):
        table(tmp_path / "train.csv", ["ann", "bo", *["cy"] * rows], lot_no=5)
        return load_data(str(tmp_path), PRIVATE | {"public_split": None}).preprocessing

    assert kept(1) == kept(500)


def test_a_person_s_rows_do_not_decide_which_column_tells_the_parts(tmp_path):
    pictures(tmp_path, people := np.r_[[0] * 120, 1:9])
    rows = pd.read_csv(tmp_path / "labels.csv").assign(label=np.arange(128) % 2)
    rows.assign(split=np.where(people > 4, "test", np.where(people, "train", "mine"))).to_csv(tmp_path / "labels.csv")
    with pytest.raises(ValueError, match="line 2: split must be train, val or test"):
        load_data(str(tmp_path), PRIVATE)


def test_mistakes_are_named(tmp_path):
    def refused(message, source, **options):
        with pytest.raises(ValueError, match=message):
            data.load(source, **{"person_column": "who"} | options)

    refused("cannot be read from digits", "digits")
    refused("has no column 'patient', only x, who, label", features(tmp_path), person_column="patient")
    refused("is the target or an input", features(tmp_path), person_column="Label")
    refused("is the target or an input", features(tmp_path), include="who")
    refused("too few people to split", features(tmp_path, PEOPLE % 2))
    refused("needs the array patient in .* got none", arrays(tmp_path), person_column="patient")
    refused("beside the inputs and labels", arrays(tmp_path), person_column="y")
    np.savez(tmp_path / "rows.npz", x=PEOPLE[:, None], y=LABELS, who=np.where(PEOPLE == 1, np.nan, PEOPLE))
    refused("example 1 must have the name or number of one person, got nan", tmp_path / "rows.npz")
    (photos := tmp_path / "photos").mkdir()
    refused("has no column 'patient'", pictures(photos), person_column="patient", label="kind")
    (photos / "labels.csv").unlink()
    refused("cannot be read from a folder of pictures", photos)

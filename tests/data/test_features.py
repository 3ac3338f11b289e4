import gzip
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robustlr import data
from robustlr.data._assemble import divided
from robustlr.data._cells import blocks_of
from robustlr.data._dataset import fingerprint
from robustlr.data._features import read_unlabelled
from robustlr.data._load import read_source
from robustlr.data._numbers import number, readings
from robustlr.data._source import Reading
from robustlr.options._data import MARKS

ROWS = [(n, 1000 + 37.25 * n, n % 4 - 2, ("red", "dark blue")[n % 2], ("no", "yes")[n % 3 > 0]) for n in range(20)]
HEADER = "id,price,floor,colour,label"
CLEAN = "\n".join([HEADER, *(",".join(map(str, row)) for row in ROWS)]) + "\n"


def german(row):
    price = f"{row[1]:,.2f} €".translate(str.maketrans(",.", ".,"))
    return f"{row[0]};{price};{row[2]};{row[3]};{row[4]}"


FORMS = {
    "upper.CSV": CLEAN.replace(HEADER, HEADER.upper()).replace("red", " Red").replace("dark ", "dark \u00a0", 1),
    "excel.csv": "\ufeffSales 2024,,,,\r\n\r\n" + CLEAN.replace("\n", "\r\n,,,,\r\n"),
    "german.csv": "\n".join(["sep=;", "Preise, netto", HEADER.replace(",", ";"), *map(german, ROWS)]),
    "grouped.csv": "\n".join([HEADER, *(f'{a},"${b:,.2f}",{c},"{d}",{e}' for a, b, c, d, e in ROWS)]),
    "tabs.tsv": "A title\n" + CLEAN.replace(",", "\t").replace("-", "\u2212"),
    "ledger.csv": CLEAN.replace("-1", "1-")
    .replace("-2", "(2)")
    .replace("1074.5", "\uff11\uff10\uff17\uff14\uff0e\uff15"),
    "index.csv": CLEAN.removeprefix("id"),
    "objects.jsonl": "\n".join(json.dumps(dict(zip(HEADER.split(","), row, strict=True))) for row in ROWS),
}


def load(tmp_path, text, name="rows.csv", **options):
    (tmp_path / name).write_bytes(text.encode())
    return data.load(tmp_path / name, validation=0, **options)


def predicted(tmp_path, text, preprocessing):
    (tmp_path / "new.csv").write_text(text)
    names, x, notes = read_unlabelled(tmp_path / "new.csv", preprocessing)
    return names, x.tolist(), notes


def rows_of(dataset):
    return sorted(
        (*x, dataset.classes[y]) for s in (dataset.train, dataset.test) for x, y in zip(s.x, s.y, strict=True)
    )


@pytest.mark.parametrize("name", ["clean.csv", *FORMS])
def test_a_table_gives_the_same_features_however_it_was_saved(name, tmp_path):
    dataset = load(tmp_path, FORMS.get(name, CLEAN), name)
    assert rows_of(dataset) == [(b, c, d == "dark blue", d == "red", e) for _, b, c, d, e in ROWS]
    assert dataset.bounds is None and "colour (2)" in dataset.notes[0]


def test_a_quotation_mark_within_a_field_is_text(tmp_path):
    assert load(tmp_path, CLEAN.replace("red", '5" red')).preprocessing["features"][2]["categories"][0] == '5" red'


@given(st.decimals(-(10**9), 10**9, places=2), st.sampled_from(["", ",", " ", "'"]))
def test_numbers_are_read_with_either_mark_and_any_grouping(value, group):
    text = f"{value:,.2f}".replace(",", group)
    assert number(text, "point") == number(text.translate(str.maketrans(",.", ".,")), "comma") == float(value)
    assert number(text, "comma") is None and number(f"{text}%", "point") == float(value) / 100


def test_cells_are_converted_together_as_they_are_one_by_one():
    rng, pieces = np.random.default_rng(0), [*"0019..,,-+e %$(", ")", "123", "500", "\u0663", "\u00a0", "x", "e999"]
    texts = ["".join(rng.choice(pieces, rng.integers(6))) for _ in range(5000)]
    values, _ = readings(next(blocks_of(None, enumerate([text] for text in texts))))
    np.testing.assert_array_equal(values[:, 0], np.array([[number(t, mark) for t in texts] for mark in MARKS], float))


def test_thousands_or_decimals_are_decided_by_other_columns_or_by_the_user(tmp_path):
    def table(other):
        return "size;other;label\n" + "".join(f"1.{n:03};{other};{n % 2}\n" for n in range(20))

    with pytest.raises(ValueError, match="line 2: size may have decimals or thousands, got '1.000'. .*--decimal"):
        load(tmp_path, table(7))
    for other, options, least in ((7, {"decimal": "point"}, 1), (7, {"decimal": "comma"}, 1000), ("0,5", {}, 1000)):
        assert rows_of(load(tmp_path, table(other), **options))[0][0] == least


def test_a_folder_s_tables_are_matched_by_their_columns_names(tmp_path):
    (tmp_path / "train.csv.gz").write_bytes(gzip.compress(CLEAN.replace("label", "Sold").encode()))
    (tmp_path / "test.csv").write_text("sold,colour,floor,price\nyes,green,1,990\n")
    dataset = data.load(tmp_path, label="SOLD", ignore="floor")
    assert dataset.test.x.tolist() == [[990, 0, 1, 0]] and dataset.classes[dataset.test.y[0]] == "yes"


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN.replace("1074.5", "ask"), {}, "line 4: price must be a number .* got 'ask'"),
        (CLEAN.replace("1074.5", '"1074,5"'), {}, "line 4: price must be a number"),
        (CLEAN.replace("1074.5", "1e60"), {}, "line 4: price is too large"),
        (CLEAN.replace("1074.5", '"1074.5'), {}, "line 21: unexpected end of data"),
        (CLEAN.replace("label", "sold"), {}, "no column 'label', only id, price, .* --label"),
        (CLEAN, {"ignore": ["flor"]}, "no column 'flor'"),
        (CLEAN, {"ignore": ["price", "floor", "colour"]}, "no column to learn from"),
        (CLEAN + "20,1.5,0,red,no\n", {"label": "price"}, "21 different numbers, so it holds no classes"),
        ("name,label\n" + "".join(f"N{n},{n % 2}\n" for n in range(20)), {}, "over 10 different texts.* --ignore"),
        (CLEAN, {"image_size": 8}, "--image-size has no meaning for a table"),
    ],
)
def test_mistakes_are_named(tmp_path, text, options, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, text, **options)


def test_empty_cells_get_the_training_rows_median_which_is_counted_and_stored(tmp_path):
    (tmp_path / "train.csv").write_text("a,b,label\n1,5,x\n,6,y\n2,7,x\nNA,8,y\n90,9,x\n")
    (tmp_path / "test.csv").write_text("a,b,label\n1000,0,x\n2000,0,x\n?,0,y\n")
    dataset = data.load(tmp_path, validation=0)
    assert dataset.train.x[:, 0].tolist() == [1, 2, 2, 2, 90] and dataset.test.x[2, 0] == 2
    assert "median: a (3)" in dataset.notes[0]
    names, x, notes = predicted(tmp_path, "A title\nb,a\n\n,4\n", dataset.preprocessing)
    assert x == [[4, 7]] and names[0].endswith("new.csv:4") and "b (1)" in notes[0]


@pytest.mark.parametrize(
    ("trained", "text", "expected"),
    [
        ("1,5", "a,b\n2.125,3\n", 2.125),
        ("1,5", "a;b\n2,125;3\n", 2.125),
        ("1,5", "a;b\n2.125;0.5\n", 2.125),
        ("1,5", "a;b\n2.125;0,5\n", 2125),
        ("1,5", "a;b\n2.125;3\n", None),
        ("1,5", "a\tb\n2.125\t3\n", None),
        ("1.5", "a;b\n2,125;3\n", None),
        ("1.5", 'a,b\n"2,125",3\n', 2125),
        ("1.500", "a;b\n2.125;3\n", 2125),
        ("1.500", "a,b\n2.125,3\n", 2.125),
    ],
)
def test_new_rows_are_read_by_their_own_decimal_marks(tmp_path, trained, text, expected):
    options = {"decimal": "comma"} if trained == "1.500" else {}
    preprocessing = load(tmp_path, "a;b;label\n" + f"{trained};1;x\n3;2;y\n" * 5, **options).preprocessing
    if expected is None:
        with pytest.raises(ValueError, match="line 2: a may have decimals or thousands"):
            predicted(tmp_path, text, preprocessing)
    else:
        assert predicted(tmp_path, text, preprocessing)[1][0][0] == expected


@pytest.mark.parametrize(("step", "zone"), [("D", None), ("12h", None), ("1500ms", None), ("D", "+01:00")])
def test_dates_match_in_every_format(tmp_path, step, zone):
    frame = pd.DataFrame(
        {"day": [*pd.date_range("2020-01-01", periods=3, freq=step, tz=zone)] * 4, "label": [0, 1] * 6}
    )
    frame.to_csv(tmp_path / "a.csv"), frame.to_parquet(tmp_path / "a.parquet")
    frame.to_json(tmp_path / "a.json", date_format="iso")
    spelled = sorted({day.lower() for day in json.loads((tmp_path / "a.json").read_text())["day"].values()})
    first_version = {"kind": "table", "features": [{"name": "day", "categories": spelled}]}
    for preprocessing in (data.load(tmp_path / "a.csv").preprocessing, first_version):
        for name in ("a.csv", "a.parquet", "a.json"):
            assert read_unlabelled(tmp_path / name, preprocessing)[1].tolist() == np.eye(3).tolist() * 4


def test_each_file_of_a_folder_is_read_by_its_own_decimal_marks(tmp_path):
    (tmp_path / "train.csv").write_text("a;label\n1,5;x\n2,5;y\n")
    for text in ("a,label\n2.125,x\n", "a;label\n2,125;x\n"):
        (tmp_path / "test.csv").write_text(text)
        assert data.load(tmp_path).test.x.tolist() == [[2.125]]
    (tmp_path / "test.csv").write_text("a;label\n2.125;x\n")
    with pytest.raises(ValueError, match="test.csv', line 2: a may have decimals or thousands"):
        data.load(tmp_path)
    (tmp_path / "train.csv").write_text("a;label\n1,5;x\n2.500;y\n")
    assert data.load(tmp_path).test.x.tolist() == [[2125]]


@pytest.mark.parametrize(
    ("name", "cell", "is_identifier"),
    [
        ("PassengerId", lambda n: n + 1, True),
        ("Sample ID", lambda n: f"S-{n}", True),
        ("patient_id", lambda n: n // 2 * 977, True),
        ("No.", lambda n: 40 - n, True),
        ("account number", lambda n: n**3, True),
        ("Patient", lambda n: 100 + 2 * n, True),
        ("passengerid", lambda n: n * 7 % 40, True),
        ("HomeId", lambda n: n * 7 % 41, True),
        ("triglycerid", lambda n: 50 + n * 37 % 350, False),
        ("chlorid", lambda n: 85 + n % 30, False),
        ("mid", lambda n: n * 37 % 900, False),
        ("reynolds_number", lambda n: 1000 * n, False),
        ("price_index", lambda n: 100 + 3 * n, False),
        ("Sn", lambda n: n * 37 % 300, False),
        ("shop_id", lambda n: n % 3, False),
        ("amount paid", lambda n: n * 7, False),
        ("NO", lambda n: n / 8, False),
        ("day", lambda n: n, False),
    ],
)
def test_identifiers_are_left_out_and_named(tmp_path, name, cell, is_identifier):
    text = f"{name},x,label\n" + "".join(f"{cell(n)},{n % 7},{n // 20}\n" for n in range(40))
    dataset = load(tmp_path, text)
    assert dataset.input_shape == (2 - is_identifier,)
    assert (f"identifiers: {name.lower()}" in dataset.notes[0]) == is_identifier
    if name != "Sample ID":
        assert load(tmp_path, text, include=name).input_shape == (2,)


def test_a_run_of_the_first_version_keeps_its_columns_marks_and_classes(tmp_path):
    (tmp_path / "train.csv").write_text(
        "userid;a;label\n" + "".join(f"{n};0,5;{('1', '+1')[n % 2]}\n" for n in range(9))
    )
    (tmp_path / "test.csv").write_text("userid,a,label\n9,2.125,1\n")
    stored = {"kind": "table", "features": [{"name": "userid", "decimal": None}, {"name": "a", "decimal": "comma"}]}
    dataset = divided(tmp_path, read_source(tmp_path, Reading(stored=stored)), 0, 0)
    assert (dataset.test.x.tolist(), dataset.classes, dataset.preprocessing) == ([[9, 2125]], ("+1", "1"), stored)


def test_a_stored_run_gets_the_same_arrays_again(tmp_path):
    first = load(tmp_path, FORMS["german.csv"].replace("1.074,50 €", ""))
    reading = Reading(stored=json.loads(json.dumps(first.preprocessing)))
    assert fingerprint(divided("", read_source(tmp_path / "rows.csv", reading), 0, 0)) == fingerprint(first)

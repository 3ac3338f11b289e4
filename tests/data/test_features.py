import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from robustlr import data
from robustlr.data import _features
from robustlr.data._numbers import number
from robustlr.training._private import load_data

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
    "index.csv": CLEAN.removeprefix("id"),
    "objects.jsonl": "\n".join(json.dumps(dict(zip(HEADER.split(","), row, strict=True))) for row in ROWS),
}


def load(tmp_path, text, name="rows.csv", **options):
    (tmp_path / name).write_bytes(text.encode())
    return data.load(tmp_path / name, validation=0, **options)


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


def test_under_a_budget_the_columns_tell_nothing_that_only_training_rows_do(tmp_path):
    (tmp_path / "train.csv").write_text(CLEAN)
    (tmp_path / "test.csv").write_text(f"{HEADER}\n0,5,0,red,no\n1,900,0,red,yes\n")
    config = {"epsilon": 1, "public_split": None, "validation": 0.1, "seed": 0}
    with pytest.raises(ValueError, match="colour has 'dark blue' in training rows alone"):
        load_data(str(tmp_path), config)
    features = load_data(str(tmp_path), config | {"ignore": ("colour",)}).preprocessing["features"]
    assert features == [{"name": "price", "decimal": None}, {"name": "floor", "decimal": None}]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN.replace("1074.5", ""), {}, "line 4: price has no value"),
        (CLEAN.replace("1074.5", "ask"), {}, "line 4: price must be a number .* got 'ask'"),
        (CLEAN.replace("1074.5", '"1074,5"'), {}, "line 4: price must be a number"),
        (CLEAN.replace("1074.5", "1e60"), {}, "NaN or infinity"),
        (CLEAN.replace("1074.5", '"1074.5'), {}, "line 21: unexpected end of data"),
        (CLEAN.replace("label", "sold"), {}, "no column 'label', only id, price, .* --label"),
        (CLEAN, {"ignore": ["flor"]}, "no column 'flor'"),
        (CLEAN, {"ignore": ["price", "floor", "colour"]}, "no column to learn from"),
        (CLEAN + "20,1.5,0,red,no\n", {"label": "price"}, "21 different numbers, so it holds no classes"),
        ("name,label\n" + "".join(f"N{n},{n % 2}\n" for n in range(20)), {}, "20 different texts.* --ignore"),
        (CLEAN, {"image_size": 8}, "--image-size has no meaning for a table"),
    ],
)
def test_mistakes_are_named(tmp_path, text, options, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, text, **options)


def test_a_table_beyond_the_limit_is_refused_before_it_is_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(_features, "LARGEST_TABLE", 2**20)
    (tmp_path / "rows.csv.gz").write_bytes(gzip.compress(b'"' * 2**21))
    with pytest.raises(ValueError, match="is over 1 MiB"):
        data.load(tmp_path / "rows.csv.gz")


@pytest.mark.parametrize("typed", ["Yes", "yes.", "\uff59es"])
def test_a_class_that_is_spelt_in_two_ways_is_refused_with_its_line(tmp_path, typed):
    (tmp_path / "t.csv").write_text(CLEAN.replace("yes", typed, 1), encoding="utf-8")
    with pytest.raises(ValueError, match="line 3: label is 'yes' in other rows"):
        data.load(tmp_path / "t.csv")

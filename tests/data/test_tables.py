import gzip
import json
import tracemalloc
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from robustlr import data
from robustlr.data import _cells, _inputs, _json_rows, _labels, _parquet, _strips
from robustlr.data._dataset import fingerprint
from robustlr.data._tables import cell_text, column, read_table

FRAME = pd.DataFrame(
    {
        "size": [None if n == 3 else 1.125 + n % 5 for n in range(12)],
        "city": ["Zürich", "São Paulo", "Besançon"] * 4,
        "open": [True, False] * 6,
        "label": [0, 0, 1] * 4,
    }
)


def workbook(frame, path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"About": ["Shops"]}).to_excel(book, sheet_name="Notes")
        frame.to_excel(book, sheet_name="Rows", startrow=2, startcol=1)
        book.sheets["Rows"]["A1"], book.sheets["Rows"]["K30"] = "A title", "A remark"


def in_encoding(encoding, **options):
    return lambda frame, path: frame.to_csv(path, encoding=encoding, **options)


def in_layout(orient, **options):
    return lambda frame, path: frame.to_json(path, orient=orient, **options)


WRITERS = {
    "a.xlsx": workbook,
    "a.parquet": lambda frame, path: frame.set_axis(list("abcdefghijkl")).astype({"city": "category"}).to_parquet(path),
    "windows.csv.gz": in_encoding("cp1252", sep=";", float_format="%.4f", decimal=","),
    "unicode.txt": in_encoding("utf-16", sep="\t"),
    "mac.csv": in_encoding("utf-8", lineterminator="\r"),
    "spaces.txt": in_encoding("utf-8", sep=" ", index=False, na_rep="NA"),
    "lines.json": in_layout("records", lines=True),
    **{f"{orient}.json": in_layout(orient, indent=1) for orient in ("records", "columns", "index", "split", "table")},
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_dataset(tmp_path, name):
    FRAME.to_csv(tmp_path / "clean.csv", index=False)
    WRITERS[name](FRAME, tmp_path / name)
    dataset = data.load(tmp_path / name)
    assert fingerprint(dataset) == fingerprint(data.load(tmp_path / "clean.csv")) and dataset.input_shape == (6,)
    assert dataset.preprocessing["features"][1]["categories"] == ["besançon", "são paulo", "zürich"]


@pytest.mark.parametrize(
    ("encoding", "words", "given"),
    [
        ("cp1251", "Москва Казань Пермь", None),
        ("cp932", "東京 大阪 さっぽろ", None),
        ("cp932", "配送が遅くて残念です。 この映画はとても良かった。", None),
        ("cp1250", "Łódź Gdańsk", "cp1250"),
        ("utf-16-le", "Łódź Gdańsk", "utf-16-le"),
        ("utf-32", "Łódź Gdańsk", None),
        ("cp1252", "£5.20 naïve Malmö", None),
    ],
)
def test_an_encoding_is_detected_or_given(tmp_path, encoding, words, given):
    (tmp_path / "a.csv").write_text("\n".join(["city", *words.split() * 5]), encoding=encoding)
    assert column(read_table(tmp_path / "a.csv", encoding=given), "city", cell_text) == words.split() * 5


WESTERN = ["sí no", "été hiver", "sì no", "à où", "5€ 10€", "25°C 30°C", "AÇÃO NÃO", "créé évité", "hyvä pää"]
OTHERS = {"cp1251": "да нет", "cp1253": "γάτα σκύλος", "cp932": "テスト データ", "gb18030": "北京 上海 广州 男 女"}


@pytest.mark.parametrize(("encoding", "words"), [*(("cp1252", words) for words in WESTERN), *OTHERS.items()])
def test_a_few_short_words_in_many_rows_tell_the_encoding(tmp_path, encoding, words):
    labels = words.split() * 250
    rows = (f"{n % 70};{n * 7 % 99},5;{label}" for n, label in enumerate(labels))
    (tmp_path / "a.csv").write_text("\r\n".join(["age;weight;label", *rows]), encoding=encoding)
    assert column(read_table(tmp_path / "a.csv"), "label", cell_text) == labels


@pytest.mark.parametrize("name", ["a.csv", "a.json", "a.jsonl"])
def test_rows_keep_their_cells_and_lines_across_blocks(tmp_path, name):
    rows = [{"a": f"{n}\n{'x' * 20}", **({"b": "late"} if n > 20_000 else {})} for n in range(21_000)]
    texts = {"a.json": json.dumps(rows), "a.jsonl": "\n".join(map(json.dumps, rows))}
    (tmp_path / name).write_text(texts.get(name) or pd.DataFrame(rows).to_csv(index=False))
    table = read_table(tmp_path / name)
    assert column(table, "a", cell_text) == [row["a"] for row in rows]
    assert [text for _, block in table.blocks(["b"]) for text in block.text.to_pylist()] == [
        r.get("b", "") for r in rows
    ]
    assert table.lines[-1] == (42_001 if name == "a.csv" else 21_000)


@pytest.mark.parametrize("name", ["a.parquet", "a.json"])
def test_columns_that_are_read_apart_meet_in_their_rows(tmp_path, monkeypatch, name):
    monkeypatch.setattr(_parquet, "_READERS_BYTES", 2**18), monkeypatch.setattr(_parquet, "_LARGEST_BATCH", 2**16)
    monkeypatch.setattr(_strips, "_HELD_BYTES", 2**16)
    monkeypatch.setattr(_json_rows, "LONGEST_LINE", 1000)  # So that the object cannot be parsed whole.
    texts = [f'{n}",}}\\ {"é" * (n % 40)}' for n in range(5000)]
    frame = pd.DataFrame({"a": range(5000), "a.b": texts, "c": [None, 0.5] * 2500, "label": texts[::-1], "e": True})
    frame.to_json(tmp_path / name) if name == "a.json" else frame.to_parquet(tmp_path / name, row_group_size=1700)
    table = read_table(tmp_path / name, {"label"})
    expected = [list(map(str, range(5000))), texts, ["", "0.5"] * 2500, texts[::-1], ["True"] * 5000]
    assert [column(table, name, cell_text) for name in table.columns] == expected
    assert table.lines.tolist() == list(range(1, 5001))


def test_the_cells_of_json_columns_are_matched_by_their_keys(tmp_path):
    (tmp_path / "a.json").write_text('{"a": {"0": 1, "1": 2}, "label": {"1": "y", "0": "x"}}')
    assert column(read_table(tmp_path / "a.json", {"label"}), "label", cell_text) == ["x", "y"]


def test_a_folder_is_read_in_one_format_and_says_what_it_left_out(tmp_path):
    FRAME.to_csv(tmp_path / "train.csv"), FRAME.to_parquet(tmp_path / "train.parquet")
    FRAME[:3].to_parquet(tmp_path / "val.parquet"), FRAME.drop(columns="label").to_csv(tmp_path / "test.csv")
    for name in ("README.txt", "metadata.json", "sample_submission.csv"):
        (tmp_path / name).write_text("{}")
    dataset = data.load(tmp_path)
    assert (len(dataset.train) + len(dataset.test), len(dataset.validation)) == (12, 3)
    assert "Left out" in dataset.notes[0] and "test.csv" in dataset.notes[0]


def test_a_table_that_is_named_like_paperwork_is_read_if_it_has_the_columns(tmp_path):
    FRAME.to_csv(tmp_path / "city.csv"), FRAME.to_csv(tmp_path / "state.csv")
    FRAME[["label"]].to_csv(tmp_path / "submission.csv"), (tmp_path / "codebook.csv").write_bytes(b"\0")
    dataset = data.load(tmp_path, validation=0)
    assert len(dataset.train) + len(dataset.test) == 24 and "codebook.csv, submission.csv" in dataset.notes[0]


def two_sheets(path):
    with pd.ExcelWriter(path) as book:
        FRAME.to_excel(book, sheet_name="train"), FRAME.to_excel(book, sheet_name="test")


def far_corner(path):
    book = openpyxl.Workbook()
    book.active.append(["x", "label"]), book.active.cell(2**15, 2**14, 1), book.save(path)


def zip_bomb(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet1.xml", b" " * 2**25)


def repeated_text(path):
    texts = pa.DictionaryArray.from_arrays(np.zeros(10_000, np.int32), ["x" * 10**6])
    pq.write_table(pa.table({"x": texts, "label": np.arange(10_000) % 2}), path)


REFUSED = {
    "bomb.csv.gz": (lambda: gzip.compress(b"1\n" * 2**24, 1), "is over 24 MiB"),
    "bomb.xlsx": (zip_bomb, "is over 24 MiB"),
    "bomb.parquet": (repeated_text, "is over 24 MiB"),
    "corner.xlsx": (far_corner, "over 268,435,456 cells"),
    "sheets.xlsx": (two_sheets, "each of the sheets train, test"),
    "text.xlsx": (lambda: b"x,label\n", "Cannot read the workbook"),
    "text.parquet": (lambda: b"x,label\n", "Cannot read .* as Parquet"),
    "footer.parquet": (lambda: b"PAR1\0\0\0\x10PAR1", "describes its columns in over 32 MiB"),
    "workbook.csv": (lambda: b"PK\x03\x04\x14", "is no text, but a workbook"),
    "cell.csv": (lambda: b"x,label\n1,a\n" + b"9" * (2**22 + 1) + b",b\n", "line 3: the limits are 4,194,304 char"),
    "cell.jsonl": (lambda: b'{"label": "' + b"9" * (2**22 + 1) + b'"}', "line 1: the limits are 4,194,304 char"),
    "label.csv": (lambda: b"x,label\n1,a\n2," + b"z" * 1001, "line 3: label must be at most 1,000 characters"),
    "spaces.csv": (lambda: b"x,label\n1,a\n2,b\n1" + b" " * 10**6 + b"2,a\n", "line 4: x must be a number"),
    "wide.csv": (lambda: b"label" + b"," * 2**16 + b"\n1\n", "over 65,536 columns"),
    "ragged.csv": (lambda: b"A title\nx,label\n1,a\n2,b,,,,,,,,3\n", "line 4: it has 10 fields"),
    "short.csv": (lambda: b"label,x,y\na,1,2\nb,3\n", "line 3: it has 2 fields"),
    "deep.jsonl": (lambda: b'{"x":' + b"[" * 10**5 + b"]" * 10**5 + b"}", "nested over 32 deep"),
    "deep.json": (lambda: b'[{"x":' + b"[" * 33 + b"]" * 33 + b"}]", "nested over 32 deep"),
    "lists.json": (lambda: b'[{"x": [' + b"[]," * 2**21, "over 1,048,576 lists and objects"),
    "cut.json": (lambda: b'[{"x": 1, "label": 1}, {"x": 2, "la', "line 2: expected one JSON object"),
    "prose.txt": (lambda: b"Once upon a time,\nthere was", "is no table"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_damaged_file_or_one_past_a_limit_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(_cells, "LARGEST_TABLE", 24 * 2**20)
    write, message = REFUSED[name]
    write(tmp_path / name) if write.__code__.co_argcount else (tmp_path / name).write_bytes(write())
    with pytest.raises(ValueError, match=message):
        data.load(tmp_path / name)


def test_too_many_classes_are_refused(tmp_path):
    (tmp_path / "a.csv").write_text("x,label\n" + "".join(f"1,{n}\n" for n in range(_labels.MOST_CLASSES + 2)))
    with pytest.raises(ValueError, match="over 65,536 different labels"):
        data.load(tmp_path / "a.csv")


def test_one_hot_inputs_are_copied_once_and_limited(tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_text("a,b,label\n" + "".join(f"a{n % 250},b{n % 249},{n % 2}\n" for n in range(10_000)))
    tracemalloc.start()
    data.load(tmp_path / "a.csv")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.3 * 10_000 * 499 * 4
    monkeypatch.setattr(_inputs, "LARGEST_ARRAY", 2**24)
    with pytest.raises(ValueError, match="rows of 499 inputs.* such as a"):
        data.load(tmp_path / "a.csv")

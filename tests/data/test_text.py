import csv
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from robustlr.data._text import Columns, text_pool


def read(folder, name, content, **columns):
    content = content.encode() if isinstance(content, str) else content
    (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    pool = text_pool([str(folder / name)], Columns(**columns))
    return {role: column.tolist() for role, column in pool.columns.items() if role not in ("part", "site")}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\n"""Fine"", café",1\n,0\n'),
        ("a.CSV", '\ufeff ID; Review ;Label;\r\n\r\n7;"""Fine"", café"; 1.0;\r\n;;;\r\n8;;0\r\n'),
        ("a.tsv.gz", 'sentence\tlabel\n"Fine", café\t1\nsentence\tlabel\n\t0'),
        ("a.tsv", 'label\ttext\n1\t"Fine", café\n0\t\n'.encode("utf-16")),
        ("a.tsv", 'text\tlabel\n"""Fine"", café"\t1\n\t0\n'),
        ("a.txt", 'Review No.\treview\tlabel\n1\t"Fine", café\t1\n2\t\t0\n'.encode("cp1252")),
        ("a.json", '{"text": ["\\"Fine\\", café", null], "label": [1, 0]}'),
        ("a.jsonl.gz", '{"text": "\\"Fine\\", caf\\u00e9", "label": 1.0}\n\n{"label": "0", "text": null}\n'),
    ],
)
def test_every_form_of_a_table_gives_the_same_rows(tmp_path, name, content):
    assert read(tmp_path, name, content) == {"text": ['"Fine", café', ""], "label": ["1", "0"]}


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0")), min_size=1, max_size=4))
def test_any_text_survives_csv_and_jsonl(tmp_path_factory, texts):
    folder, table = tmp_path_factory.mktemp("rows"), io.StringIO()
    csv.writer(table, quoting=csv.QUOTE_ALL).writerows([("text", "label"), *((text, "x") for text in texts)])
    lines = "\n".join(json.dumps({"text": text, "label": "x"}, ensure_ascii=False) for text in texts)
    assert read(folder, "a.csv", table.getvalue())["text"] == read(folder, "a.jsonl", lines)["text"] == texts


@pytest.mark.parametrize("text", ["two\nlines", "two\nli\tnes", 'a "b"\r\n\nc'])
def test_a_quoted_field_of_a_tsv_file_may_hold_line_breaks(tmp_path, text):
    table = io.StringIO()
    csv.writer(table, delimiter="\t").writerows([("label", "text"), ("pos", text), ("neg", "a")])
    assert read(tmp_path, "a.tsv", table.getvalue()) == {"text": [text, "a"], "label": ["pos", "neg"]}


def test_stray_quotation_marks_do_not_join_the_rows_of_a_tsv_file(tmp_path):
    texts = ['"He said', 'so"', 'a 5" nail']
    assert read(tmp_path, "a.tsv", "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))["text"] == texts


def test_a_folder_s_paperwork_and_unlabelled_test_file_are_passed_over(tmp_path):
    (tmp_path / "dev").mkdir()
    files = {"train.csv": "text,label\na,1\n", "dev/0.csv": "text,label\nb,0\n", "test.csv": "id,text\n1,c\n"}
    for name, text in (files | {"README.txt": "Hi", "train_info.json": "{}", "sample_submission.csv": "id\n1"}).items():
        (tmp_path / name).write_text(text)
    pool = text_pool([str(tmp_path)], Columns())
    assert pool.columns["text"].tolist() == ["b", "a"] and pool.held_files == ("dev/0.csv",)


def test_pairs_choices_and_clients_are_found(tmp_path):
    assert read(tmp_path, "a.tsv", "index\tquestion\tsentence\tlabel\tsite\n0\tq\ts\tyes\tx\n", client="Site") == {
        "text": ["q"],
        "pair": ["s"],
        "label": ["yes"],
        "client": ["x"],
    }
    row = {"row": 4, "activity": "a", "ctx": "c", "endings": ["x", "y"], "label": 1}
    assert read(tmp_path, "a.jsonl", json.dumps(row)) == {"text": ["c"], "choices": [["x", "y"]], "label": [1]}
    assert read(tmp_path, "a.csv", "story\nonce\n", task="language-model") == {"text": ["once"]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\n", "holds no rows"),
        ("a.csv", "text,label\nok,1\nyes, but,0\n", "line 3: it has 3 fields"),
        ("a.csv", 'text,label\n"open,1\nmore,0\n', "unexpected end of data"),
        ("a.csv", "text,label\nok,1\nno,\n", "line 3: label must be a word or a number"),
        ("a.csv", "text,label\nbrûlée,1\n".encode() + b"caf\xe9,0\n", "line 3: the text is not UTF-8"),
        ("a.csv", "text,stars\nok,1\n", "no column 'label', only text, stars. Name"),
        ("a.csv", "title,body,label\na,b,1\n", "--text"),
        ("a.jsonl", '{"text": "a", "label": 1', "line 1: expected one JSON object"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"label": 1}', "line 2: text is missing"),
        ("a.jsonl", '{"text": "a", "choices": ["x", "y"], "label": 2}', "a choice from 0 to 1"),
    ],
)
def test_a_bad_table_is_refused_with_its_line(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, name, content)

"""Under a budget, one private row changes nothing but its own inputs, unless it is refused."""

import json

import numpy as np
import pytest
from PIL import Image

from robustlr.data._assemble import divided
from robustlr.data._load import read_source
from robustlr.data._pool import array_pool
from robustlr.data._source import Reading, Shard
from robustlr.data._text import Columns, text_pool

HEADER = "case_id;dose;drug;rare;label"
ROWS = [f"{n % 4};1.{n:03};{('a', 'bé')[n % 2]};;{('+1', '-1')[n % 2]}" for n in range(10)]
CHANGES = {
    0: ["77", "", "x"],
    1: ["", "9999", "0,5", "0.5", "1,250", "high"],
    2: ["secret", "", "5", "b\udce9"],
    3: ["secret", "3"],
    4: ["1", "1,0", "secret"],
}


def last_five(told, names):
    return np.arange(len(told)) >= len(told) - 5


def outcome(path, rows, **options):
    """All that a run could show, and the inputs of all rows but the first."""
    path.write_text("\n".join(rows), encoding="utf-8", errors="surrogateescape")
    try:
        (shard,) = read_source(path, Reading(public=last_five, **options))
    except ValueError:
        return None
    return shard.preprocessing, shard.notes, shard.classes.tolist(), shard.x[1:].tolist(), shard.y[1:].tolist()


@pytest.mark.parametrize(("delimiter", "options"), [(";", {"decimal": "point"}), ("\t", {})])
def test_a_private_row_of_a_table_decides_nothing(tmp_path, delimiter, options):
    def with_first(row):
        return outcome(tmp_path / "a.csv", [r.replace(";", delimiter) for r in (HEADER, row, *ROWS[1:])], **options)

    usual, fields = with_first(ROWS[0]), ROWS[0].split(";")
    outcomes = {
        (place, cell): with_first(";".join([*fields[:place], cell, *fields[place + 1 :]]))
        for place, cells in CHANGES.items()
        for cell in cells
    }
    refused = {change for change, found in outcomes.items() if found != usual}
    assert refused == {(1, "0,5"), (1, "high"), (2, "b\udce9"), (4, "secret")} | (set() if options else {(1, "1,250")})
    assert all(outcomes[change] is None for change in refused) and usual[0]["features"][0]["fill"] == np.float32(1.007)


def test_the_keys_of_a_private_row_decide_no_column_and_no_task(tmp_path):
    rows = [{"text": "a", "label": n % 2} for n in range(10)]
    changed = [{"choices": ["a", "b"], "hiv": 1, "label": 0, "text": "a"}, *rows[1:]]
    assert outcome(tmp_path / "a.jsonl", map(json.dumps, rows)) == outcome(
        tmp_path / "a.jsonl", map(json.dumps, changed)
    )
    pool = text_pool([str(tmp_path / "a.jsonl")], Columns(), last_five)
    assert (pool.task, pool.names) == ("classification", {"label": "label", "text": "text"})


def test_lines_that_other_rows_could_join_or_part_are_refused(tmp_path):
    (tmp_path / "a.tsv").write_text('label\ttext\n0\t"two\n1\tlines"\n' + "0\ta\n1\tb\n" * 4)
    with pytest.raises(ValueError, match="line 3: this may be one row or several"):
        text_pool([str(tmp_path / "a.tsv")], Columns(), last_five)


def test_a_pool_of_pictures_holds_out_those_that_chose_their_size(tmp_path):
    for n in range(10):
        (tmp_path / "ab"[n % 2]).mkdir(exist_ok=True)
        Image.new("RGB", (8, 8) if n < 4 else (16, 16), (n, 0, 0)).save(tmp_path / "ab"[n % 2] / f"{n}.png")
    (tmp_path / "notes.json").write_text("{}")
    pool = array_pool([str(tmp_path)], lambda told, names: np.array([name < "4" for name in names]))
    assert pool.columns["x"].shape[1:3] == (8, 8)
    assert sorted(pool.columns["x"][pool.columns["part"] == "test", 4, 4, 0]) == [0, 1, 2, 3]


def test_public_arrays_decide_the_scale_and_the_classes_names():
    def dataset(public, private, label="b"):
        train = Shard("train", np.full((3, 2, 2, 1), private), np.array([" b", "a", label]), "train", None)
        test = Shard("test", np.full((2, 2, 2, 1), public), np.array([" b", "a"]), "test", None)
        return divided("", [train, test], 0, 0, private=True)

    assert dataset(200, 1).train.x.dtype == np.uint8 and dataset(-1, 1).bounds is None
    assert dataset(1, 1).classes == (" b", "a") and dataset(1, 1).train.y.tolist() == [0, 1, 0]
    for public, private in ((1, 2), (200, 0.5), (200, -1)):
        with pytest.raises(ValueError, match="The held-out images are pixels"):
            dataset(public, private)
    with pytest.raises(ValueError, match="'c' is in training rows only"):
        dataset(1, 1, "c")

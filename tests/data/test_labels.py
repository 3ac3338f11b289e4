import numpy as np
import pytest

from robustlr import data
from robustlr.data._assemble import divided
from robustlr.data._source import Shard
from robustlr.data._text import Columns, text_pool


def from_array(folder, labels):
    np.savez(folder / "a.npz", x=np.ones((len(labels), 2)), y=labels)
    return data.load(folder / "a.npz").classes


def from_table(folder, labels):
    (folder / "a.csv").write_text("text;label\n" + "".join(f"a;{label}\n" for label in labels), encoding="utf-8")
    return data.load(folder / "a.csv").classes


def from_text(folder, labels):
    (folder / "a.csv").write_text("text;label\n" + "".join(f"a;{label}\n" for label in labels), encoding="utf-8")
    return tuple(sorted(set(text_pool([str(folder / "a.csv")], Columns()).columns["label"])))


READERS = pytest.mark.parametrize("classes_of", [from_array, from_table, from_text])


@READERS
def test_spellings_of_one_label_are_one_class(tmp_path, classes_of):
    for labels, classes in (
        (["0", "-0", "1", "+1", "1.0", "1,0"], ("0", "1")),
        (["big dog", "big  dog ", "caf\u00e9", "cafe\u0301", "caf\u00e9\u200b"], ("big dog", "caf\u00e9")),
        (["TRUE", "true", "False"], ("False", "True")),
        (["+1", "-1"], ("+1", "-1")),
        (["A", "a", "!", "?"], ("!", "?", "A", "a")),
        (["Mild", "None"], ("Mild", "None")),
        (["APAC", "EU", "NA"], ("APAC", "EU", "NA")),
        (["AS", "EU", "NA", "SA"], ("AS", "EU", "NA", "SA")),
    ):
        assert classes_of(tmp_path, labels * 3) == classes


@READERS
def test_doubtful_spellings_and_missing_labels_are_refused(tmp_path, classes_of):
    for usual, odd in (("pos", "Pos"), ("yes", "yes."), ("yes", "\uff59es"), ("7", "07"), ("not spam", "not_spam")):
        with pytest.raises(ValueError, match=f"label is {usual!r} in other rows, got {odd!r}"):
            classes_of(tmp_path, [odd, usual, usual, "other"])
    for mark in ("NA", "n/a", "?", "nan", "#N/A", "NULL", "None", "-"):
        with pytest.raises(ValueError, match="marks a missing value"):
            classes_of(tmp_path, ["0", "1", mark])


def test_a_stored_run_keeps_classes_that_are_spelt_alike():
    shards = [Shard(None, np.ones((9, 2)), np.array(["cat", "Cat", "cat "] * 3), "a", None)]
    assert divided("a", shards, 0, 0, stored_classes=["Cat", "cat", "cat "]).classes == ("Cat", "cat", "cat ")

import gzip
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robustlr import data
from robustlr.data import _load, _sizes
from robustlr.data._source import Reading
from tests.pictures import idx

X = np.random.default_rng(0).integers(256, size=(60, 6, 5, 3), dtype=np.uint8)
Y = (np.arange(60) % 3).astype(np.uint8)
PARTS = {"x_train": X[:45], "y_train": Y[:45], "x_test": X[45:], "y_test": Y[45:]}


def write(path, **arrays):
    path.parent.mkdir(exist_ok=True)
    np.savez(path, **arrays)
    return path


def assert_is_the_clean_set(dataset):
    np.testing.assert_allclose(dataset.train.inputs(), X[:45] / 255, atol=1e-6)
    np.testing.assert_allclose(dataset.test.inputs(), X[45:] / 255, atol=1e-6)
    np.testing.assert_array_equal(dataset.train.y, Y[:45])
    assert dataset.bounds == (0, 1)


@given(st.integers(0, 999))
def test_digits_are_split_by_class_and_seed_without_overlap(seed):
    dataset = data.load("digits", seed=seed)
    splits = dataset.train, dataset.validation, dataset.test
    assert len({image.tobytes() for split in splits for image in split.x}) == sum(map(len, splits)) == 1797
    totals = sum(np.bincount(split.y) for split in splits)
    assert np.abs(np.bincount(dataset.test.y) - 0.2 * totals).max() <= 0.5
    np.testing.assert_array_equal(dataset.test.x, data.load("digits", seed=seed, validation=0).test.x)
    assert not np.array_equal(dataset.test.x, data.load("digits", seed=seed + 1).test.x)


FORMS = {
    "as it is": lambda name, a: (name, a),
    "upper-case X": lambda name, a: (name.replace("x", "X"), a),
    "floats to 1": lambda name, a: (name, a / 255 if name[0] == "x" else a),
    "floats to 255": lambda name, a: (name, a.astype(float)),
    "channels first": lambda name, a: (name, np.moveaxis(a, 3, 1) if name[0] == "x" else a),
    "a column of labels from 1": lambda name, a: (name, a[:, None] + 1 if name[0] == "y" else a),
    "words": lambda name, a: (name, np.array(["ant", "bee", "cat"])[a] if name[0] == "y" else a),
    "dev for test": lambda name, a: (name.replace("test", "dev"), a),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_usual_ways_to_save_arrays_give_the_same_set(tmp_path, form):
    write(tmp_path / "set.npz", **dict(FORMS[form](*item) for item in PARTS.items()))
    assert_is_the_clean_set(data.load(tmp_path / "set.npz", validation=0))
    assert_is_the_clean_set(data.load(tmp_path, validation=0))


@pytest.mark.parametrize("pattern", ["train-{}.npz", "train/{}.npz"])
def test_shards_are_joined_in_numeric_order(tmp_path, pattern):
    for number, start in ((1, 0), (2, 15), (10, 30)):
        write(tmp_path / pattern.format(number), x=X[start : start + 15], y=Y[start : start + 15])
    write(tmp_path / "test.npz", x=X[45:], y=Y[45:], classes=np.array(["a", "b", "c"]))
    (tmp_path / "._train-1.npz").write_text("macOS leaves these")
    dataset = data.load(tmp_path, validation=0)
    assert_is_the_clean_set(dataset)
    assert dataset.classes == ("a", "b", "c")


def test_a_given_validation_part_is_used_and_features_have_no_bounds(tmp_path):
    features = X.reshape(60, -1) - 100.5
    path = write(tmp_path / "t.npz", x_train=features[:50], y_train=Y[:50], x_val=features[50:], y_val=Y[50:])
    dataset = data.load(path)
    np.testing.assert_array_equal(dataset.validation.x, features[50:])
    assert (len(dataset.train), len(dataset.test), dataset.bounds) == (41, 9, None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y_test": None}, "must hold both x_test and y_test"),
        ({"x_train": None, "y_train": None}, "no training examples"),
        ({"y_train": Y[:40]}, r"x_train and y_train.*got \(45, 6, 5, 3\) and \(40,\)"),
        ({"y_train": np.eye(3)[Y[:45]]}, r"shapes \[examples, ...\] and \[examples\]"),
        ({"x_test": X[45:, :4]}, r"one shape, got \(6, 5, 3\).*\(4, 5, 3\)"),
        ({"x_test": np.where(np.arange(15)[:, None, None, None] == 7, np.nan, X[45:])}, "NaN.*first example 7"),
        ({"x_test": X[45:] / 255}, "Use one scale"),
        ({"x_test": X[45:] / 127.5 - 1}, "Use one scale"),
        ({"y_train": Y[:45] + 0.5}, "whole numbers or words, got 0.5"),
        ({"y_train": 0 * Y[:45]}, "at least 2 classes"),
        ({"y_test": Y[45:] + 1}, "label '3' in held-out examples"),
        ({"classes": np.array(["a", "b"])}, "must index the array classes"),
        ({"y_train": Y[:45].astype(object)}, "pickles are never loaded"),
        ({"x_train": X[:45].astype(complex)}, "real numbers"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, change, message):
    path = write(tmp_path / "set.npz", **{name: a for name, a in (PARTS | change).items() if a is not None})
    with pytest.raises(ValueError, match=message):
        data.load(path)


def test_shards_that_contradict_one_another_are_refused(tmp_path):
    write(tmp_path / "train.npz", x=X[:45], y=Y[:45], classes=np.char.encode(["é", "b", "c"], "utf-8"))
    assert data.load(tmp_path).classes == ("é", "b", "c")
    test = write(tmp_path / "test.npz", x=X[45:], y=Y[45:], classes=["b", "é", "c"])
    with pytest.raises(ValueError, match="same classes in one order"):
        data.load(tmp_path)
    test.rename(tmp_path / "train_test_split_test.npz")
    with pytest.raises(ValueError, match="must tell one split, got test and train"):
        data.load(tmp_path)


def test_missing_and_damaged_files_are_named(tmp_path):
    with pytest.raises(ValueError, match="nothing.npz' does not exist"):
        data.load(tmp_path / "nothing.npz")
    with pytest.raises(ValueError, match="holds no .npz file"):
        data.load(tmp_path)
    path = tmp_path / "set.npz"
    np.savez_compressed(path, **PARTS)
    whole = path.read_bytes()
    for damaged in (b"", b"x,y\n1,2\n", whole[:2000], whole[:900] + bytes(200) + whole[1100:]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="Cannot read.*set.npz"):
            data.load(path)


def test_arrays_that_declare_more_than_they_may_are_refused_unread(tmp_path, monkeypatch):
    for shape in ((10**6, 10**6), (10**12, 0)):
        with zipfile.ZipFile(tmp_path / "set.npz", "w") as archive, archive.open("x.npy", "w") as member:
            np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": shape})
        with pytest.raises(ValueError, match="x.npy has 128 bytes, too few for its shape"):
            data.load(tmp_path / "set.npz")

    (folder := tmp_path / "idx").mkdir()
    (folder / "train-labels-idx1-ubyte").write_bytes(idx(Y))
    (folder / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(b"\0\0\x08\x03" + 3 * b"\0\1\0\0"))
    with pytest.raises(ValueError, match="would take 281,474,976,710,656 bytes"):
        data.load(folder)
    (folder / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(X[..., 0]) + bytes(10**6)))
    with pytest.raises(ValueError, match="has more bytes, and its header promises 1,816"):
        data.load(folder)

    monkeypatch.setattr(_sizes, "_ALWAYS_UNZIPPED", 10**6)
    for shard in ("train-0", "train-1"):  # Each is within the limit.
        np.savez_compressed(tmp_path / f"{shard}.npz", x=np.zeros((60, 10**4), np.uint8), y=Y)
    with pytest.raises(ValueError, match="the limit is 200 times as many"):
        data.load(tmp_path)


def test_an_unknown_file_is_told_what_can_be_read_and_an_archive_of_arrays_may_have_any_name(tmp_path):
    for name, advice in (("set.h5", "none of those.$"), ("set.zip", "Unpack it"), ("cat.jpg", "Name the folder")):
        (tmp_path / name).write_bytes(b"\x89HDF")
        with pytest.raises(ValueError, match=f"data must be .*npz.*{advice}"):
            data.load(tmp_path / name)
    assert_is_the_clean_set(data.load(write(tmp_path / "set.npz", **PARTS).rename(tmp_path / "set.bin"), validation=0))


def test_a_part_is_traced_to_the_name_that_told_it_unless_the_format_did(tmp_path):
    write(tmp_path / "blood_test.npz", x=X[:2], y=Y[:2])
    write(tmp_path / "whole.npz", x_test=X[:1], y_test=Y[:1], x_train=X[:1], y_train=Y[:1])
    calls = []
    shards = _load.read_source(tmp_path, Reading(public=lambda *call: calls.append(call)))
    assert [shard.told_by for shard in shards] == ["blood_test.npz", None, None]
    assert calls == [(["test", "test", "train", "test"], None)]

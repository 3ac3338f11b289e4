import dataclasses

import numpy as np
import pytest
from PIL import Image

from robustlr import data
from robustlr.data import Reading, fingerprint, for_pixels
from robustlr.data._for_model import read_for_model
from tests.pictures import CLASSES, drawn, write_folder

SHAPE = 6, 8, 3
ROWS = [(n, 1.5 * n, ("red", "blue")[n % 2], ("no", "yes")[n % 3 > 0]) for n in range(20)]
MANY = tuple(f"n{n}" for n in range(1000))
X = np.arange(60, dtype=np.float32).reshape(20, 3)


def read(source, reading=None, **model):
    defaults = {"input_shape": None, "pixels": None, "classes": None, "validation": 0.1, "seed": 0}
    return read_for_model(source, reading or Reading(), **defaults | model)


def splits(dataset):
    return dataset.train, dataset.validation, dataset.test


def labels(dataset):
    return np.concatenate([split.y for split in splits(dataset)])


def is_unlabelled(dataset):
    return labels(dataset).dtype == np.int32 and (labels(dataset) == -1).all()


def pictures(folder, numbers=range(10)):
    folder.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        Image.fromarray(drawn(number)).save(folder / f"{number}.png")
    return folder


def table(path, header, columns, rows=ROWS):
    path.write_text("\n".join([header, *(",".join(str(row[n]) for n in columns) for row in rows)]) + "\n")
    return path


def arrays(path, **named):
    np.savez(path, **named)
    return path


@pytest.fixture
def trained(tmp_path):
    return data.load(table(tmp_path / "own.csv", "id,price,colour,kind", range(4)), label="kind")


@pytest.mark.parametrize("kind", ["folders", "listed", "arrays", "quantities", "table", "prices"])
def test_a_runs_own_data_is_split_as_it_was(tmp_path, kind):
    options = {"regression": kind in ("quantities", "prices")}
    if kind == "folders":
        source = write_folder(tmp_path)
    elif kind == "listed":
        source = pictures(tmp_path, range(20))
        table(source / "labels.csv", "image,class", (0, 3))
    elif kind in ("arrays", "quantities"):
        source = arrays(tmp_path / "a.npz", x=X, y=np.arange(20) % 2 * 4)
    else:
        source = table(tmp_path / "t.csv", "id,price,colour,kind", range(4))
        options["label"] = "kind" if kind == "table" else "price"
    own = data.load(source, seed=3, **options)
    model = {"input_shape": own.input_shape, "pixels": bool(own.bounds), "classes": own.classes, "target": own.target}
    usual = "kind" if kind == "table" else None
    again = read(source, Reading(stored=own.preprocessing), **model, usual_label=usual, seed=3)
    assert fingerprint(again) == fingerprint(own) and again.target == own.target
    if not own.target:
        assert fingerprint(read(source, Reading(label=options.get("label")), seed=3)) == fingerprint(own)


@pytest.mark.parametrize(
    ("y", "classes", "expected", "guessed"),
    [
        (["sea_lion", "Dog"], ("cat", "dog", "sea lion"), [2, 1], False),
        (["dog"], ("cat", "dog"), [1], False),
        ([7, 3], tuple("0123456789"), [7, 3], False),
        ([4, 3], tuple("345678"), [1, 0], False),
        ([2, 0], ("a", "b", "c"), [2, 0], True),
        (["no", "yes"], ("0", "1"), [0, 1], True),
        (MANY[:20], MANY, list(range(20)), False),
        ([207, 3], MANY, [207, 3], True),
    ],
)
def test_labels_become_the_models_classes(tmp_path, y, classes, expected, guessed):
    dataset = read(arrays(tmp_path / "a.npz", x=X, y=np.resize(y, 20)), classes=classes)
    for split in splits(dataset):
        assert split.y.tolist() == np.resize(expected, 20)[split.x[:, 0].astype(int) // 3].tolist()
    assert dataset.classes == classes and len(dataset.test) and bool(dataset.notes) == guessed


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (["cat", "fox"], ("cat", "dog")),
        ([2, 3], tuple("345678")),
        ([0, 5], ("a", "b", "c")),
        (["a"], ("a", "a", "b")),
        ([0, 1], MANY),
    ],
)
def test_other_classes_are_dropped_with_a_note(tmp_path, y, classes):
    dataset = read(arrays(tmp_path / "a.npz", x=X, y=np.resize(y, 20)), classes=classes)
    assert is_unlabelled(dataset) and dataset.classes == classes and "labels are not used" in dataset.notes[-1]


def test_a_model_with_no_classes_ignores_labels(tmp_path):
    folder = write_folder(tmp_path / "photos")
    dataset = read(folder, classes=())
    assert is_unlabelled(dataset) and np.array_equal(dataset.test.x, data.load(folder).test.x)
    assert is_unlabelled(read(arrays(tmp_path / "a.npz", x=X, y=X[:, 0] / 7), classes=()))
    assert "are classes" in read(folder, classes=(), target="y").notes[-1]


@pytest.mark.parametrize("folders", [[""], ["a/b"], ["images_1", "images_2"], ["test"], ["2023/may", "2024"]])
def test_pictures_need_no_classes(tmp_path, folders):
    for folder in folders:
        pictures(tmp_path / folder)
    dataset = read(tmp_path, Reading(stored=for_pixels(SHAPE, True), stream=True), input_shape=SHAPE, classes=CLASSES)
    assert is_unlabelled(dataset) and dataset.streams and dataset.test.x[:].shape == (2 * len(folders), *SHAPE)
    assert sorted(row for split in splits(dataset) for row in split.x.rows) == list(range(10 * len(folders)))


def test_one_folder_of_a_known_class_is_labelled(tmp_path):
    pictures(tmp_path / "Car")
    assert set(labels(read(tmp_path, classes=CLASSES))) == {1}


def test_a_table_of_other_facts_labels_no_picture(tmp_path):
    table(pictures(tmp_path, range(20)) / "metadata.csv", "image,price,author", range(3))
    assert is_unlabelled(read(tmp_path, classes=CLASSES))
    assert read(tmp_path, Reading(label="author")).classes == ("blue", "red")


def test_named_parts_are_kept(tmp_path, trained):
    pictures(tmp_path / "photos/train", range(7))
    pictures(tmp_path / "photos/test", range(3))
    (tmp_path / "rows").mkdir()
    table(tmp_path / "rows/val.csv", "price,colour", (1, 2), ROWS[:7])
    table(tmp_path / "rows/test.csv", "price,colour", (1, 2), ROWS[:3])
    arrays(tmp_path / "a.npz", x_train=X[:7], x_test=X[:3])
    for name, stored in (("photos", None), ("rows", trained.preprocessing), ("a.npz", None)):
        dataset = read(tmp_path / name, Reading(stored=stored), validation=0)
        assert is_unlabelled(dataset) and list(map(len, splits(dataset))) == [7, 0, 3]


def test_the_seed_decides_a_split_with_no_labels(tmp_path):
    arrays(tmp_path / "1.npz", x=X[:10])
    arrays(tmp_path / "2.npz", x=X[10:])
    first, again, other = (fingerprint(read(tmp_path, seed=seed)) for seed in (0, 0, 1))
    assert first == again != other


def test_numbers_that_look_like_pixels_keep_their_scale(tmp_path):
    source = arrays(tmp_path / "a.npz", x=np.full((10, 4, 4), 51))
    assert read(source, pixels=True).test.inputs().max() == pytest.approx(0.2)
    assert read(source, pixels=False).test.inputs().max() == 51


@pytest.mark.parametrize("blank", [False, True])
def test_rows_are_read_as_the_runs_were(tmp_path, trained, blank):
    header, columns = ("Colour,Price,kind", (2, 1, 4)) if blank else ("Colour,Price", (2, 1))
    source = table(tmp_path / "new.csv", header, columns, [(*row, "") for row in ROWS])
    dataset = read(source, Reading(stored=trained.preprocessing), classes=trained.classes, usual_label="kind")
    new, old = (sorted(row for split in splits(each) for row in split.x.tolist()) for each in (dataset, trained))
    assert is_unlabelled(dataset) and new == old and dataset.classes == trained.classes


def test_a_module_takes_plain_numbers(tmp_path):
    dataset = read(table(tmp_path / "t.csv", "id,price,age", (0, 1, 0)), input_shape=(2,))
    assert is_unlabelled(dataset) and np.array_equal(dataset.train.x[:, 0], 1.5 * dataset.train.x[:, 1])


def test_bad_input_is_refused(tmp_path, trained):
    def refused(message, source, reading=None, **model):
        with pytest.raises(ValueError, match=message):
            read(source, reading, **model)

    run, rows = Reading(stored=trained.preprocessing), table(tmp_path / "t.csv", "price,colour", (1, 2))
    refused("no column 'knid'", rows, dataclasses.replace(run, label="knid"))
    refused("words in colour", rows)
    refused("takes pictures", rows, input_shape=SHAPE, pixels=True)
    refused("no column 'colour'", table(tmp_path / "t.csv", "id,price", (0, 1)), run)
    refused("no header", table(tmp_path / "t.csv", "0.5,3", (1, 0)))
    gap = table(tmp_path / "t.csv", "price,colour,label", (1, 2, 3), [*ROWS, (0, 1, "red", "")])
    refused("line 22: label", gap, run)
    file = tmp_path / "a.npz"
    refused("both x_test and y_test", arrays(file, x_train=X, y_train=np.arange(20) % 2, x_test=X))
    refused("the array x", arrays(file, images=X))
    refused("at least 8 examples", arrays(file, x=X[:7]))
    refused("must have the shapes", arrays(file, x=1.0))
    refused("NaN", arrays(file, x=X * np.nan))
    refused(r"shape \(4,\)", arrays(file, x=X), input_shape=(4,))
    refused("takes pixels", arrays(file, x=-np.ones((9, 4, 4))), pixels=True)
    file.write_bytes(file.read_bytes()[:100])
    refused("Cannot read", file)
    refused("does not exist", tmp_path / "absent")
    folder = pictures(tmp_path / "photos")
    refused("takes a table", folder, run)
    refused("takes no pixels", folder, input_shape=SHAPE, pixels=False)
    refused("--label has no meaning", folder, Reading(label="kind"))
    table(folder / "labels.csv", "image,label", (0, 1), [(f"{n}.png", n % 2) for n in range(11)])
    refused("has no picture '10.png'", folder)

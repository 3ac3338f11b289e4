"""Pictures beside a table of their names and labels."""

import json

import numpy as np
import pytest
from PIL import Image

from robustlr import data
from robustlr.data import _load
from robustlr.data._pictures import for_pixels
from robustlr.data._source import Reading
from tests.pictures import CLASSES, drawn, write_folder

TRAIN, TEST = range(12), range(12, 18)


def pictures(root, pattern, numbers=TRAIN, drawing=lambda n: n):
    for n in numbers:
        (path := root / pattern.format(n=n, label=CLASSES[n % 3], half=n // 6)).parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(drawn(drawing(n))).save(path)


def table(path, header, pattern, numbers=TRAIN):
    """In the reverse of the pictures' order."""
    marks = {n: ",".join(str(int(n % 3 == place)) for place in range(3)) for n in numbers}
    rows = [pattern.format(n=n, label=CLASSES[n % 3], index=n % 3, marks=marks[n]) for n in reversed(numbers)]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([header] * bool(header) + rows) + "\n")


def competition(root):
    pictures(root, "train_images/{n}.png")
    pictures(root, "test_images/{n}.png", range(6), lambda n: n + 50)  # Numbered alike.
    table(root / "train.csv", "id,diagnosis", "{n},{label}")
    table(root / "test.csv", "id", "{n}", range(6))
    table(root / "sample_submission.csv", "id,diagnosis", "{n},bus", range(6))
    (root / "README.txt").write_text('Some "words\n')


def imagefolder(root):
    for part, numbers in (("train", TRAIN), ("test", TEST)):
        pictures(root, part + "/{n}.png", numbers)
        table(root / part / "metadata.csv", "file_name,text,label", "{n}.png,a photo,{label}", numbers)


def split_column(root):
    pictures(root, "images/{n}.png", range(18))
    rows = [
        {"image": f"images/{n}.png", "class": CLASSES[n % 3], "split": ("train", "Test")[n > 11]} for n in range(18)
    ]
    (root / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))


def laid_out(files, name, header, row, *more):
    def write(root):
        for pattern in (files, *more):
            pictures(root, pattern, drawing=lambda n, pattern=pattern: n if pattern == files else 99)
        table(root / name, header, row)

    return write


LAYOUTS = {
    "competition": (competition, "", "train.csv"),
    "imagefolder": (imagefolder, ""),
    "a column of splits": (split_column, "", "data.jsonl"),
    "one folder": (laid_out("images/{n}.png", "labels.csv", "filename,label", "{n}.png,{label}"), "", "labels.csv"),
    "flat": (laid_out("a{n}.PNG", "list.tsv", "Name\tKind", "A{n}.jpg\t{label}"), "", "list.tsv"),
    "lost zeros": (laid_out("train/train/00{n}.png", "trainLabels.csv", "id,label", "{n},{label}"), ""),
    "in parts": (laid_out("x/skin_images_part_{half}/a{n}.png", "x/info.csv", "key,dx", "a{n},{label}"), ""),
    "by patient": (laid_out("p{half}/{n}.png", "info.csv", "path,label", r"C:\scans\{n}.png,{label}"), ""),
    "one-hot": (laid_out("img/a{n}.png", "truth.csv", "image,bus,car,train", "a{n},{marks}", "masks/a{n}.png"), ""),
    "apart": (laid_out("img/{n}.png", "labels/all.csv", ",image,target", "{index},{n},{label}"), "labels/all.csv"),
}  # fmt: skip


@pytest.mark.parametrize(("layout", "source"), [(name, source) for name in LAYOUTS for source in LAYOUTS[name][1:]])
def test_each_picture_gets_the_label_of_its_row(tmp_path, layout, source):
    LAYOUTS[layout][0](tmp_path)
    shards = {shard.part or "train": shard for shard in _load.read_source(tmp_path / source, Reading())}
    expected = {"train": TRAIN} | ({"test": TEST} if layout in ("imagefolder", "a column of splits") else {})
    assert shards.keys() == expected.keys()
    for part, numbers in expected.items():
        np.testing.assert_array_equal(shards[part].x, np.stack(list(map(drawn, numbers))))
        assert shards[part].y.tolist() == [CLASSES[n % 3] for n in numbers]
    assert _load.holds_pictures(str(tmp_path / source), Reading())


def test_a_competition_s_unlabelled_pictures_are_told_of_and_never_become_a_class(tmp_path):
    competition(tmp_path)
    table(tmp_path / "test.csv", "id,diagnosis", "{n},0", range(6))
    dataset = data.load(tmp_path)
    assert dataset.classes == CLASSES and "no table labels them: test_images/0.png" in dataset.notes[-1]
    (before,) = _load.read_source(tmp_path, Reading(stored=for_pixels((12, 16, 3), (0, 1), "crop")))
    assert set(before.y) == {"train_images", "test_images"}
    for name in ("train.csv", "test.csv"):
        (tmp_path / name).unlink()
    with pytest.raises(ValueError, match="test_images, train_images of .* are splits, and not classes"):
        data.load(tmp_path)


@pytest.mark.parametrize(
    ("header", "row", "last", "message"),
    [
        ("image,label", "{n}.png,{label}", "99.png,bus", "line 14: .* has no picture '99.png'. 1 of 13 rows"),
        ("image,label", "{n}.png,{label}", "0.png,car", "line 14: 'images/0.png' is also listed at .* line 13"),
        ("image,label", "{n}.png,{label}", "12.png,", "line 14: the label '' marks a missing value"),
        ("image,label", "{n}.png,{label}", "12.png,Bus", "line 14: label is 'bus' in other rows"),
        ("image,label", "{n}.png,{label}", "twin,bus", "may be 'images/a/twin.png' or 'images/b/twin.png'"),
        ("image,a,b,c", "{n}.png,{marks}", "12.png,1,1,0", "line 14: one of a, b, c must be 1"),
        ("image,dx,sex", "{n}.png,{label},f", "", "only image, dx, sex. Name the column of their classes with --label"),
        ("image,size", "{n}.png,{n}.5", "", "too few examples"),
        ("", "{n}.png,{label}", "", "has no header"),
    ],
)
def test_a_list_s_mistakes_are_named(tmp_path, header, row, last, message):
    pictures(tmp_path, "images/{n}.png", range(13))
    for folder in "ab":
        pictures(tmp_path, f"images/{folder}/twin.png", [0])
    table(tmp_path / "labels.csv", header, row)
    with (tmp_path / "labels.csv").open("a") as file:
        file.write(last)
    with pytest.raises(ValueError, match=message):
        data.load(tmp_path)


def test_folders_of_classes_are_not_overruled_by_a_table_that_says_no_more(tmp_path):
    write_folder(tmp_path)
    table(tmp_path / "credits.csv", "file,author", "{n}.png,person {n}")
    table(tmp_path / "labels.csv", "file,label,colour", "{label}/{n}.png,{index},{label}ish", range(9))
    dataset = data.load(tmp_path, validation=0)
    assert dataset.classes == CLASSES and len(dataset.train) + len(dataset.test) == 30
    assert data.load(tmp_path, label="colour").classes == ("busish", "carish", "trainish")


def test_a_table_stays_one_beside_plots_and_pictures_that_share_its_numbers(tmp_path):
    pictures(tmp_path, "figures/{n}.png"), pictures(tmp_path, "plots/{label}.png")
    table(tmp_path / "rows.csv", "id,x,y,z,label", "{n},{marks},{label}")
    for source in (tmp_path, tmp_path / "rows.csv"):
        assert (dataset := data.load(source)).input_shape == (3,) and "give --image-size" in dataset.notes[-1]
        assert not _load.holds_pictures(str(source), Reading())
    assert data.load(tmp_path, image_size=4).input_shape == (4, 4, 3)
    table(tmp_path / "rows.csv", "photo,x,y,z,label", "{n}.png,{marks},{label}")
    assert data.load(tmp_path).input_shape == (12, 16, 3) and data.load(tmp_path, ignore="photo").input_shape == (3,)


def test_under_a_budget_the_table_tells_the_part_and_no_private_row_shows(tmp_path):
    def told():
        shards = _load.read_source(tmp_path, Reading(public=lambda parts, names: np.array(parts) == "test"))
        return [(shard.told_by, shard.notes, shard.preprocessing, sorted(set(shard.y))) for shard in shards]

    imagefolder(tmp_path)
    before = told()
    assert [each[0] for each in before] == ["test/metadata.csv", "train/metadata.csv"]
    Image.new("RGB", (40, 5)).save(tmp_path / "train/jane-doe.png")
    listed = tmp_path / "train/metadata.csv"
    listed.write_text(listed.read_text().replace("11.png,a photo,train", "jane-doe.png,x,bus\u200b"))
    assert told() == before


@pytest.mark.parametrize(
    ("name", "header"),
    [("results.csv", "file,label"), ("metadata.csv", "file,category"), ("annotations.csv", "file,class")],
)
def test_a_table_of_other_facts_leaves_the_folders_their_classes(tmp_path, name, header):
    pictures(tmp_path, "{label}/{n}.png")
    table(tmp_path / name, header, "{n}.png,other {marks:.1}", range(8))
    dataset = data.load(tmp_path)
    assert dataset.classes == tuple(sorted(CLASSES)) and name in " ".join(dataset.notes)
    assert sum(map(len, (dataset.train, dataset.validation, dataset.test))) == 12

import gzip
import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image

from robustlr import data
from robustlr.data import _load
from robustlr.data._dataset import fingerprint
from robustlr.data._pictures import for_pixels
from robustlr.data._source import Reading
from tests.pictures import CLASSES, drawn, idx, prepare_tfds, read_picture, write_folder

PIXELS = drawn(0)
COLOUR, GREY = Image.fromarray(PIXELS), Image.fromarray(PIXELS[..., 0])
AS_GREY = PIXELS[..., :1].repeat(3, -1)
PALETTE = Image.fromarray(np.arange(12 * 16, dtype=np.uint8).reshape(12, 16))  # An entry for each pixel.
PALETTE.putpalette(PIXELS.tobytes())


def turned(orientation, turn):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return COLOUR.transpose(turn), {"exif": exif}


FORMS = {
    "grey.png": (GREY, {}, AS_GREY, 0),
    "grey-alpha.png": (GREY.convert("LA"), {}, AS_GREY, 0),
    "16-bit.png": (Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257), {}, AS_GREY, 0),
    "16-bit.tif": (Image.fromarray(PIXELS[..., 0].astype(">u2") * np.uint16(257)), {}, AS_GREY, 0),
    "float.tif": (Image.fromarray(PIXELS[..., 0] / np.float32(255)), {}, AS_GREY, 0),
    "rgba.png": (COLOUR.convert("RGBA"), {}, PIXELS, 0),
    "clear.png": (Image.new("RGBA", (16, 12), (9, 9, 9, 0)), {}, np.full_like(PIXELS, 255), 0),
    "palette.png": (PALETTE, {}, PIXELS, 0),
    "palette.gif": (PALETTE, {}, PIXELS, 0),
    "cmyk.jpg": (COLOUR.convert("CMYK"), {"quality": 100}, PIXELS, 3),
    "on-its-side.png": (*turned(6, Image.Transpose.ROTATE_90), PIXELS, 0),
    "on-its-side.tif": (*turned(8, Image.Transpose.ROTATE_270), PIXELS, 0),
    "grey-on-its-side.tif": (GREY.transpose(Image.Transpose.ROTATE_90), {"tiffinfo": {0x0112: 6}}, AS_GREY, 0),
    "upside-down.jpg": (*turned(3, Image.Transpose.ROTATE_180), PIXELS, 6),
    "large.jpg": (Image.fromarray(drawn(0, 480, 640)), {}, PIXELS, 6),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_picture_gives_the_same_pixels_however_it_was_saved(name, tmp_path):
    image, options, expected, tolerance = FORMS[name]
    image.save(tmp_path / name, **options)
    np.testing.assert_allclose(read_picture(tmp_path / name, name, (12, 16, 3)).astype(int), expected, atol=tolerance)


def assert_holds(split, numbers):
    order = sorted(numbers, key=lambda number: (number % 3, number))
    np.testing.assert_array_equal(np.asarray(split.x), np.stack(list(map(drawn, order))))
    np.testing.assert_array_equal(split.y, np.array(order) % 3)


def test_a_folder_is_read_past_its_clutter_and_a_class_may_be_missing_from_the_test_split(tmp_path):
    root = tmp_path / "archive" / "vehicles"
    write_folder(root / "Training")
    write_folder(root / "test", (30, 31))
    (root / "Training/bus/3.png").rename(root / "Training/bus/3.PNG")
    for name in ("Training/bus/._0.png", "Training/car/Thumbs.db", "Training/notes/todo.txt", "__MACOSX/a/1.png"):
        (root / name).parent.mkdir(exist_ok=True, parents=True)
        (root / name).write_text("no picture")
    COLOUR.save(root / "cover.png")
    dataset = data.load(tmp_path, validation=0)
    assert (dataset.classes, dataset.bounds) == (CLASSES, (0, 1))
    assert "cover.png" in dataset.notes[0] and "todo.txt" in dataset.notes[0]
    assert_holds(dataset.train, range(30))
    assert_holds(dataset.test, (30, 31))


def test_mixed_sizes_get_one_and_the_choice_is_told(tmp_path):
    write_folder(tmp_path, range(9), height=70, width=100)
    write_folder(tmp_path, range(9, 12), height=300, width=200)
    assert data.load(tmp_path).input_shape == (64, 64, 3) and "64 x 64" in data.load(tmp_path).notes[0]
    assert data.load(tmp_path, image_size=20).input_shape == (20, 20, 3)


def test_a_stream_has_the_same_splits_and_reads_nothing_before_it_must(tmp_path):
    held, streamed = (data.load(write_folder(tmp_path / "a"), stream=stream) for stream in (None, True))
    assert (held.streams, streamed.streams) == (False, True)
    for name in ("train", "validation", "test"):
        np.testing.assert_array_equal(getattr(held, name).inputs(), getattr(streamed, name).inputs())
    (moved := shutil.copytree(tmp_path / "a", tmp_path / "b")).joinpath("car/4.png").write_bytes(b"")
    assert fingerprint(data.load(moved, stream=True, image_size=4)) != fingerprint(streamed)
    assert fingerprint(data.load(moved, stream=True, image_size=4)) == fingerprint(
        data.load(tmp_path / "a", stream=True, image_size=4)
    )


def cut_short(root):
    for path in (root / "car/4.png", root / "bus/3.png"):
        path.write_bytes(path.read_bytes()[:70])


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (cut_short, {"image_size": 8}, r"Cannot read .*bus/3.png.* truncated.* Cannot read .*car/4.png"),
        (lambda root: (root / "car/4.png").write_text("<html>"), {}, "car/4.png': it is no picture"),
        (lambda root: (root / "car/phone.HEIC").touch(), {}, "car/phone.HEIC. Convert them to JPEG"),
        (lambda root: write_folder(root / "test"), {}, "Cannot tell which split 'bus'"),
        (lambda root: [path.rename(root / path.name) for path in list(root.glob("*/*"))], {}, "they have no class"),
        (lambda root: Image.new("1", (20_000, 10_000)).save(root / "car/4.png"), {}, "over 178 million pixels"),
        (lambda root: (root / "bus").rename(root / "Car"), {}, "is 'Car' in other rows"),
        (lambda root: (root / "bus").rename(root / "nan"), {}, "nan/0.png': the label 'nan' marks a missing value"),
        (lambda root: None, {"image_size": 5000}, "--image-size must be"),
        (lambda root: None, {"label": "kind"}, "--label has no meaning for a folder of pictures"),
    ],
)
def test_a_folder_s_mistakes_are_named(tmp_path, spoil, options, message):
    spoil(write_folder(tmp_path))
    with pytest.raises(ValueError, match=message):
        data.load(tmp_path, **options)


def test_idx_files_are_paired_and_checked(tmp_path):
    x, y = np.stack([drawn(number)[..., 0] for number in range(12)]), np.arange(12) % 3 + 1
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(x[:9])))
    (tmp_path / "train-images-idx3-ubyte").write_bytes(idx(x[:9]))
    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(idx(y[:9]))
    (tmp_path / "t10k-images.idx3-ubyte").write_bytes(idx(x[9:]))
    with pytest.raises(ValueError, match="t10k-images.idx3-ubyte' has no file of labels"):
        data.load(tmp_path)
    (tmp_path / "t10k-labels.idx1-ubyte").write_bytes(idx(y[9:])[:-1])
    with pytest.raises(ValueError, match="has 10 bytes, and its header promises 11"):
        data.load(tmp_path)
    (tmp_path / "t10k-labels.idx1-ubyte").write_bytes(idx(y[9:]))
    dataset = data.load(tmp_path, validation=0)
    assert dataset.classes == ("1", "2", "3") and dataset.test.y.tolist() == [0, 1, 2]
    np.testing.assert_array_equal(dataset.train.x[..., 0], x[:9])


@pytest.mark.parametrize("file_format", ["array_record", "tfrecord"])
def test_a_prepared_tfds_set_is_read_without_tensorflow(tmp_path, monkeypatch, file_format):
    folder = prepare_tfds(tmp_path, file_format)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    for source, stream in (("tfds:vehicles", False), (f"tfds:{folder}", True)):
        dataset = data.load(source, validation=0, stream=stream)
        assert dataset.classes == CLASSES and "the splits test" in dataset.notes[0]
        np.testing.assert_array_equal(np.asarray(dataset.train.x), np.stack(list(map(drawn, range(30)))))
        np.testing.assert_array_equal(dataset.test.y, np.arange(30, 39) % 3)
    assert data.load("tfds:vehicles", label="parity").classes == ("0", "1")

    with pytest.raises(ValueError, match="not prepared in .* tfds build cifar10 --file_format=array_record"):
        data.load("tfds:cifar10")
    (shard,) = folder.glob("*-train.*")
    shard.write_bytes(shard.read_bytes()[:1000])
    with pytest.raises(ValueError, match="tfds:vehicles is damaged"):
        data.load("tfds:vehicles")


@pytest.mark.parametrize("names", [("training_set", "test_set"), ("seg_train/seg_train", "seg_test/seg_test")])
def test_splits_under_longer_names_are_no_classes_and_a_stray_archive_is_left_out(tmp_path, names):
    write_folder(tmp_path / names[0], range(30)), write_folder(tmp_path / names[1], range(30, 39))
    np.savez(tmp_path / "embeddings.npz", vectors=np.ones(3))
    dataset = data.load(tmp_path)
    assert dataset.classes == CLASSES and len(dataset.test) == 9 and "embeddings.npz" in dataset.notes[-1]


def test_spellings_of_one_class_are_merged_unless_a_stored_run_kept_them_apart(tmp_path):
    for name, numbers in (("2", (0, 3)), ("+2", (6,)), ("10", (1, 4)), ("10 ", (7,))):
        (write_folder(tmp_path, numbers) / CLASSES[numbers[0] % 3]).rename(tmp_path / name)
    dataset = data.load(tmp_path)
    assert dataset.classes == ("2", "10") and np.bincount(dataset.train.y).tolist() == [2, 2]
    (shard,) = _load.read_source(tmp_path, Reading(stored=for_pixels((12, 16, 3), (0, 1), "crop")))
    assert set(shard.y) == {"2", "+2", "10", "10 "}

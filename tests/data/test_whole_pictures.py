"""Nothing that a picture shows is lost on its way to the model."""

import io
import threading
import warnings

import numpy as np
import pytest
from PIL import Image, ImageOps

from robustlr import data
from robustlr.data import _listing, _load, _picture_files, _pictures, _stream
from robustlr.data._picture_files import Picture
from robustlr.data._pictures import Recipe, for_pixels
from robustlr.data._source import Reading
from tests.pictures import deep_png, deep_tiff, drawn, read_picture, write_folder, write_tfrecords

RAMP = np.linspace(0, 1, 12 * 16 * 3).reshape(12, 16, 3)
GREY = RAMP[..., :1].repeat(3, -1)


def encoded(pixels, kind="PNG", **options):
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def folder_of(root, **classes):
    """Files are told by their contents, so all are called .png."""
    for label, contents in classes.items():
        (root / label).mkdir(parents=True, exist_ok=True)
        for number, content in enumerate(contents):
            (root / label / f"{number}.png").write_bytes(content)
    return root


def read(root, **options):
    (shard,) = _load.read_source(root, Reading(**options))
    return shard


def with_alpha(pixels):
    return np.dstack([pixels, np.full(pixels.shape[:2], 65535)])


DEEP = {
    "grey PNG": (lambda v: encoded(np.rint(v[..., 0]).astype("u2")), GREY, (255, 1023, 4095, 16383, 65535)),
    "int32 TIFF": (lambda v: encoded(np.rint(v[..., 0]).astype("i4"), "TIFF"), GREY, (255, 2**20 - 1)),
    "float TIFF": (lambda v: encoded(v[..., 0].astype("f4"), "TIFF"), GREY, (1 / 64, 1, 255, 4095)),
    "colour PNG": (lambda v: deep_png(np.rint(v)), RAMP, (255, 4095, 65535)),
    "colour PNG with alpha": (lambda v: deep_png(with_alpha(np.rint(v))), RAMP, (1023,)),
    "grey PNG with alpha": (lambda v: deep_png(with_alpha(np.rint(v[..., :1]))), GREY, (4095,)),
    "colour TIFF": (lambda v: deep_tiff(np.rint(v)), RAMP, (4095,)),
    "zipped colour TIFF": (lambda v: deep_tiff(np.rint(v), zipped=True), RAMP, (4095,)),
    "colour PPM": (lambda v: b"P6 16 12 65535\n" + np.rint(v).astype(">u2").tobytes(), RAMP, (4095, 65535)),
}


@pytest.mark.parametrize(("form", "white"), [(form, white) for form in DEEP for white in DEEP[form][2]])
def test_deep_pictures_share_one_white_so_that_a_dark_one_stays_dark(tmp_path, form, white):
    encode, expected, _ = DEEP[form]
    shard = read(folder_of(tmp_path, bright=[encode(white * RAMP)], dark=[encode(white * RAMP / 5)]))
    np.testing.assert_allclose(shard.x, 255 * np.stack([expected, expected / 5]), atol=1.01)
    alone = Recipe.of(shard.preprocessing).read(Picture(tmp_path / "dark/0.png", ""))
    np.testing.assert_array_equal(alone, shard.x[1])


def flat(value):
    return encoded(np.full((4, 4), value, "u2"))


def test_the_depth_is_that_of_all_pictures_and_one_that_it_cannot_show_is_refused(tmp_path):
    shard = read(folder_of(tmp_path / "many", a=[flat(1000), flat(4000)] + 150 * [flat(1000)], b=150 * [flat(900)]))
    assert shard.preprocessing["whites"] == {"integers": 4095} and shard.x[:2, 0, 0, 0].tolist() == [62, 249]
    with pytest.raises(ValueError, match="new: its values reach 5000, and 4095 is white"):
        Recipe.of(shard.preprocessing).read(Picture(flat(5000), "new"))
    with pytest.raises(ValueError, match="new: its values stay within 1000 of 65535"):
        Recipe((4, 4, 3)).read(Picture(flat(1000), "new"))
    with pytest.raises(ValueError, match="would be almost black, as the values of .*b/0.png' reach 65535"):
        read(folder_of(tmp_path / "stuck", a=2 * [flat(900)], b=[flat(65535)]))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("left", "right", "background"), [(0, 0, 255), (255, 255, 0), (255, 90, 0), (255, 0, 128)])
def test_a_transparent_picture_lies_on_a_background_that_hides_none_of_it(mode, left, right, background):
    pixels = np.zeros((12, 16, 4), np.uint8)
    pixels[3:9, 2:6], pixels[3:9, 10:14] = (left, left, left, 255), (right, right, right, 255)
    image = Image.fromarray(pixels).convert(mode)
    expected = np.where(pixels[..., 3:], pixels[..., :3], background)
    np.testing.assert_allclose(Recipe((12, 16, 3)).read(Picture(encoded(image), "")).astype(int), expected, atol=1)


def test_an_alpha_channel_that_was_left_at_zero_hides_nothing():
    content = encoded(np.dstack([drawn(0), np.zeros((12, 16), np.uint8)]))
    np.testing.assert_array_equal(Recipe((12, 16, 3)).read(Picture(content, "")), drawn(0))


def pages(kind, *sizes):
    first, *rest = (Image.fromarray(drawn(number, *size)) for number, size in enumerate(sizes))
    return encoded(first, kind, save_all=True, append_images=rest)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *((pages(kind, (12, 16), (12, 16)), "several frames") for kind in ("GIF", "PNG", "WEBP", "TIFF")),
        (pages("TIFF", (12, 16), (6, 8), (12, 16)), "several frames"),
        (deep_tiff(np.ones((4, 4, 4))), "4 bands"),
        (encoded(np.float32([[0, np.nan]]), "TIFF"), "must be finite"),
        (encoded(np.int32([[-1000, 400]]), "TIFF"), "from -1000 to 400"),
        (encoded(Image.new("1", (1, 70_000))), "a side of over 65,535"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_one_plain_picture_is_refused(content, message):
    with pytest.raises(ValueError, match=f"Cannot read scan: .*{message}"):
        Recipe((12, 16, 3)).read(Picture(content, "scan"))


@pytest.mark.parametrize("kind", ["TIFF", "MPO"])
def test_a_preview_is_no_second_picture(kind):
    pixels = Recipe((12, 16, 3)).read(Picture(pages(kind, (12, 16), (6, 8)), ""))
    np.testing.assert_allclose(pixels.astype(int), drawn(0), atol=6)


@pytest.mark.parametrize("size", [(37, 200), (200, 37), (9, 9)])
def test_both_fits_are_pillow_s_of_the_whole_picture(size):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8))
    stretched, padded = (
        Recipe((20, 24, 3), fit).read(Picture(encoded(image, "BMP"), "")) for fit in ("stretch", "pad")
    )
    np.testing.assert_array_equal(stretched, image.resize((24, 20)))
    np.testing.assert_array_equal(padded, ImageOps.pad(image, (24, 20), color="gray"))


def test_a_large_picture_is_the_same_strip_by_strip(monkeypatch):
    picture = Picture(encoded(drawn(0, 1100, 1000)[..., 0].astype("u2") * 257, "TIFF"), "")
    whole = Recipe((20, 24, 3)).read(picture)
    monkeypatch.setattr(_pictures, "_CONVERTED_AT_ONCE", 0)
    np.testing.assert_allclose(Recipe((20, 24, 3)).read(picture).astype(int), whole, atol=1)


def barred(height, width):
    pixels = np.full((height, width), 200, np.uint8)
    pixels[:, : width // 8] = 0
    return encoded(pixels)


def test_the_sides_reach_the_model_unless_a_stored_run_cropped_them(tmp_path):
    shard = read(folder_of(tmp_path, a=[barred(180, 320)], b=[barred(180, 320)]))
    assert shard.preprocessing["fit"] == "stretch" and shard.x[0, 64, [0, 12, 20, 127], 0].tolist() == [0, 0, 200, 200]
    stored = for_pixels((32, 32, 3), (0, 1), "crop") | {"source": "folder"}
    before = read(tmp_path, stored=stored)
    assert (before.x == 200).all() and before.x.shape == (2, 32, 32, 3) and before.preprocessing == stored

    mixed = read(folder_of(tmp_path, c=[barred(320, 160)]))
    assert mixed.preprocessing["fit"] == "pad" and mixed.x[2, 64, [30, 33, 90, 97], 0].tolist() == [128, 0, 200, 128]


def test_private_pictures_decide_nothing_and_are_never_named(tmp_path):
    calls = []

    def public(parts, names):
        calls.append((parts, names))
        return np.array(parts) == "test"

    def told():
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            shards = _load.read_source(tmp_path, Reading(public=public))
        facts = [(shard.preprocessing, shard.notes, shard.told_by, shard.x[1:].tolist()) for shard in shards]
        return facts, [str(warning.message) for warning in said], shards

    for part in ("train", "my_test"):
        folder_of(tmp_path / part, a=[flat(1000), flat(800)], b=[flat(900)])
    *before, shards = told()
    assert calls == [(3 * ["test"] + 3 * ["train"], [name for shard in shards for name in shard.names])]
    assert [shard.told_by for shard in shards] == ["my_test", "train"] and shards[0].names[:2] == ["0.png", "1.png"]

    (tmp_path / "train/a/0.png").write_bytes(
        encoded(Image.new("RGB", (50, 9)), "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\1")
    )
    (tmp_path / "train/a/jane-doe.json").touch()
    assert list(told()[:2]) == before
    with pytest.warns(UserWarning, match="EXIF"):
        read_picture(tmp_path / "train/a/0.png", "", (4, 4, 3))


def test_large_pictures_take_turns_in_memory(monkeypatch):
    monkeypatch.setattr(_picture_files, "_room", _picture_files._Room(400))
    monkeypatch.setattr(_stream, "_THREADS", 8)
    contents, inside, most = [encoded(drawn(0, side, side)) for side in 4 * (10, 14, 30)], {}, []

    def hold(place):
        with _picture_files.opened(Picture(contents[place], "")) as image:
            inside[place] = image.width * image.height
            threading.Event().wait(0.002)
            most.append(sum(inside.copy().values()))
            del inside[place]

    _stream.for_each(len(contents), hold)
    assert len(most) == 12 and all(pixels <= 400 or pixels == 900 for pixels in most)


def test_folders_past_the_limits_are_refused(tmp_path, monkeypatch):
    write_folder(root := tmp_path / "photos")
    (root / "bus/again").symlink_to(root)
    assert len(read(root).y) == 30
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="holds over 20 files"):
        patch.setattr(_listing, "_MOST_ENTRIES", 20)
        read(root)
    for number in range(8):
        (root / f"car/{number}").symlink_to(root / "train")
    with pytest.raises(ValueError, match="reach .*train' over 8 times"):
        read(root)
    tmp_path.joinpath("deep", *40 * "a").mkdir(parents=True)
    with pytest.raises(ValueError, match="folders over 32 deep"):
        read(tmp_path / "deep")
    with pytest.raises(ValueError, match="10,000,000 pictures would take .* half of this machine's memory"):
        _stream.Stream(None, np.broadcast_to(0, 10**7), (1024, 1024, 3), "")[:]


TFDS = {
    "float32": (
        {"shape": (12, 16, 1), "dtype": np.float32},
        encoded(RAMP[..., :1].astype("f4").view("u1")),
        GREY[..., :1],
    ),
    "uint16": ({"shape": (12, 16, 3), "dtype": np.uint16}, deep_png(np.rint(4095 * RAMP)), RAMP),
}


@pytest.mark.parametrize("dtype", TFDS)
def test_tfds_pictures_of_every_type_are_decoded(tmp_path, dtype):
    feature, content, expected = TFDS[dtype]
    shard = write_tfrecords(tmp_path / "scans/1.0.0", feature, 10 * [content])
    np.testing.assert_allclose(data.load(f"tfds:{shard.parent}").test.inputs()[0], expected, atol=0.003)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda content: content[:-5] + bytes([content[-5] ^ 1]) + content[-4:], "record at byte .* wrong checksum"),
        (lambda content: content[:8] + bytes(4) + content[12:], "length of record 0 .* wrong checksum"),
        (lambda content: content[: len(content) // 2], "does not have the 10 examples"),
    ],
)
def test_a_changed_or_missing_tfrecord_is_refused(tmp_path, spoil, message):
    shard = write_tfrecords(tmp_path / "scans/1.0.0", {}, 10 * [encoded(drawn(0))])
    shard.write_bytes(spoil(shard.read_bytes()))
    with pytest.raises(ValueError, match=message):
        data.load(f"tfds:{shard.parent}")

"""Turns a picture file, however it was saved, into pixels of one size."""

import contextlib
import io
import statistics
import struct
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from robustlr.data._bucket import in_bucket, reaching

SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".avif"}
UNREADABLE_SUFFIXES = {".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".dcm"}
LARGEST_SIDE = 1024

_FORMATS = "JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF"
_DAMAGE = OSError, EOFError, SyntaxError, ValueError, struct.error, Image.DecompressionBombError
_DEFAULT_SIDE = 128  # ResNets lose a little against 224, and train three times as fast.
_SIZES_SAMPLED = 256
_RECIPE = (
    "Turn upright by EXIF, lay on white, convert to {mode}, crop the centre to the target's proportions and resize "
    "bicubically (Pillow's ImageOps.fit), and divide by 255. A JPEG is first decoded at the smallest of its scales "
    "that is twice the target (Image.draft). The model normalises for itself."
)

Picture = Path | bytes

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")  # Cameras reach its limit.


def recipe(height: int, width: int, channels: int) -> dict[str, Any]:
    steps = _RECIPE.format(mode="grey" if channels == 1 else "RGB")
    return {"kind": "picture", "height": height, "width": width, "channels": channels, "steps": steps}


def read_picture(picture: Picture, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """uint8 of `shape`, which is `[height, width, 1 or 3]`."""
    height, width, channels = shape
    with _opened(picture, name) as file:
        file.draft(None, (2 * max(height, width),) * 2)
        file.load()
        ImageOps.exif_transpose(file, in_place=True)
        image = _opaque(_eight_bits(file)).convert("L" if channels == 1 else "RGB")
        if image.size != (width, height):
            image = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
        return np.asarray(image).reshape(shape)


def choose_size(
    count: int, picture: Callable[[int], tuple[Picture, str]], asked: int | None
) -> tuple[tuple[int, int], tuple[str, ...]]:
    """The height and width to bring `count` pictures to, judged by a sample, and a note that says so."""
    if asked:
        return (asked, asked), ()
    sizes = [_upright_size(*picture(i)) for i in range(0, count, -(-count // _SIZES_SAMPLED))]
    if len(set(sizes)) == 1 and max(sizes[0]) <= _DEFAULT_SIDE:
        return sizes[0], ()
    typical = statistics.median_low(map(min, sizes))
    side = min(typical // 32 * 32 or typical, _DEFAULT_SIDE)
    note = f"Pictures are cropped and scaled to {side} x {side}, from a typical shorter side of {typical}."
    return (side, side), (f"{note} --image-size sets another size.",)


@contextlib.contextmanager
def _opened(picture: Picture, name: str) -> Iterator[Image.Image]:
    Image.init()
    if not isinstance(picture, bytes) and in_bucket(picture):  # A download that fails is no damage.
        with reaching(picture):
            picture = picture.read_bytes()
    try:
        file = io.BytesIO(picture) if isinstance(picture, bytes) else picture
        with Image.open(file, formats=[kind for kind in _FORMATS if kind in Image.OPEN]) as image:
            yield image
    except _DAMAGE as error:
        reason = "it is no picture of a known kind" if isinstance(error, Image.UnidentifiedImageError) else error
        if isinstance(error, Image.DecompressionBombError):
            reason = f"it has over {2 * (Image.MAX_IMAGE_PIXELS or 0) // 10**6} million pixels"
        raise ValueError(f"Cannot read {name}: {reason}. Replace or remove it.") from None


def _upright_size(picture: Picture, name: str) -> tuple[int, int]:
    with _opened(picture, name) as image:
        turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return image.size if turned else image.size[::-1]


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip deeper grey pictures to white."""
    if image.mode[0] not in "IF":
        return image
    values, full = np.asarray(image, np.float32), 1 if image.mode == "F" else 2**16 - 1
    if not (values.min() >= 0 and values.max() <= full):
        raise ValueError(f"its values run from {values.min():g} to {values.max():g}, and must be within 0 and {full}")
    return Image.fromarray(np.rint(values * (255 / full)).astype(np.uint8))


def _opaque(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))

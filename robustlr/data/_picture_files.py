"""Opens a picture file within the limits, and names what is wrong with it."""

import contextlib
import ctypes
import io
import platform
import struct
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from PIL import ExifTags, Image

from robustlr.runtime import in_bucket, reaching

SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".avif"}
MOST_PIXELS = 178_956_970  # Pillow's own limit, which a program may have lifted.
LONGEST_SIDE = 65_535

_FORMATS = "JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF"
_DAMAGE = OSError, EOFError, SyntaxError, ValueError, TypeError, RuntimeError, struct.error
_MOST_PREVIEWS = 32
_PIXELS_AT_ONCE = 2**25
_LARGE = 2**23  # Pixels.
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


class Picture(NamedTuple):
    """A file or its bytes, and its name for messages.

    Attributes:
        packs_floats: Whether each pixel's four channels are the bytes of a float32, as TFDS stores those.
    """

    source: Path | bytes
    name: str
    packs_floats: bool = False

    def fetched(self) -> "Picture":
        if isinstance(self.source, bytes) or not in_bucket(self.source):
            return self
        with reaching(self.source):  # A download that fails is no damage.
            return self._replace(source=self.source.read_bytes())


class _Room:
    """Bounds the pixels that all threads hold decoded. A picture of more than that has the room to itself."""

    def __init__(self, pixels: int) -> None:
        self._size = self._free = pixels
        self._change = threading.Condition()

    @contextlib.contextmanager
    def taken(self, pixels: int) -> Iterator[None]:
        pixels = min(pixels, self._size)
        with self._change:
            self._change.wait_for(lambda: self._free >= pixels)
            self._free -= pixels
        try:
            yield
        finally:
            if pixels >= _LARGE and _GLIBC:  # Or each thread would keep what it has freed.
                _GLIBC.malloc_trim(0)
            with self._change:
                self._free += pixels
                self._change.notify_all()


_room = _Room(_PIXELS_AT_ONCE)


def open_header(picture: Picture) -> Any:
    file = io.BytesIO(picture.source) if isinstance(picture.source, bytes) else picture.source
    Image.init()
    return Image.open(file, formats=[kind for kind in _FORMATS if kind in Image.OPEN])


@contextlib.contextmanager
def opened(picture: Picture, side: int | None = None) -> Iterator[Any]:
    """The picture, not yet decoded. An error in the block becomes a `ValueError` that names the file.

    A JPEG will be decoded at the smallest of its scales that has that `side`.
    """
    too_large = f"it has over {MOST_PIXELS // 10**6} million pixels"
    try:
        with open_header(picture) as image:
            if image.width * image.height > MOST_PIXELS:
                raise ValueError(too_large)
            if max(image.size) > LONGEST_SIDE:
                raise ValueError(f"it has a side of over {LONGEST_SIDE:,} pixels")
            whole = image.width * image.height
            if side:
                image.draft(None, (side, side))
            pixels = whole if image.info.get("progressive") else image.width * image.height
            with _room.taken(pixels), contextlib.closing(image):  # Closing frees the pixels.
                yield image
        return
    except Image.DecompressionBombError:
        reason = too_large
    except Image.UnidentifiedImageError:
        reason = "it is no picture of a known kind"
    except _DAMAGE as error:
        reason = str(error).rstrip(".")
    raise ValueError(f"Cannot read {picture.name}: {reason}. Replace or remove it.")


def check_is_one_picture(image: Any) -> None:
    """Refuses a file of which Pillow would give only a part. A camera's or a scanner's previews do not count."""
    if getattr(image, "is_animated", False) and image.format != "MPO" and not _has_only_previews(image):
        raise ValueError("it has several frames or pages, and each example must be a file of one")
    if image.format == "TIFF":
        if (bands := image.tag_v2.get(ExifTags.Base.SamplesPerPixel, 1)) > len(image.mode.removesuffix("X")):
            raise ValueError(f"it has {bands} bands; save such data as arrays, in an .npz file")
        in_planes = image.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2 and bands > 1
        if in_planes and 16 in image.tag_v2.get(ExifTags.Base.BitsPerSample, ()):
            raise ValueError("its 16-bit colours lie in separate planes, and must be saved interleaved")


def _has_only_previews(image: Any) -> bool:
    """Whether the further pages of a TIFF file are copies at half the size or less."""
    if image.format != "TIFF":
        return False
    width, height = image.size
    try:
        for page in range(1, _MOST_PREVIEWS + 2):
            image.seek(page)
            if 2 * image.width > width + 1 or 2 * image.height > height + 1:
                return False
    except EOFError:
        image.seek(0)
        return True
    return False


def upright_size(image: Any) -> tuple[int, int]:
    """Height and width."""
    turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return image.size if turned else image.size[::-1]

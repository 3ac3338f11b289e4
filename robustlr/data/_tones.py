"""Brings deep and transparent pictures to opaque pixels of 8 bits, without losing what they show."""

import math
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageFilter, ImageOps

from robustlr.data._picture_files import Picture, open_header

FULL_RANGE = {"integers": 2**16 - 1, "floats": 1.0}

_DEEP_COLOUR = re.compile(r"(RGB[AX]?|LA);16[BLN]")
_SAMPLE_SIDE = 512
_NEAR = 31  # Of 255 levels. A colour this close to the background is lost in it.
_LOST_OUTLINE = 0.25

Box = tuple[int, int, int, int]
Strips = Callable[[Box], Image.Image]  # A part of a picture, in 8 bits.


class Levels(NamedTuple):
    """A deep picture's values: `"integers"` or `"floats"`, the highest, and the highest but for stray pixels."""

    kind: str
    peak: float
    bulk: float


def is_deep(image: Any, picture: Picture) -> bool:
    """Whether the file has more than 8 bits a channel. Ask before it is decoded."""
    _by_high_bytes(image)
    return picture.packs_floats or image.mode[0] in "IF" or _colour_layout(image) is not None


def levels(image: Any, picture: Picture) -> Levels:
    """Those of a deep picture, which this decodes."""
    image = _unpacked(image) if picture.packs_floats else image
    if image.mode[0] not in "IF":  # Pillow keeps the high byte of each colour.
        peak = max(high for _, high in image.getextrema()[:3])
        bulk = float(np.quantile(np.asarray(_sample(image))[..., :3], 0.999))
        return Levels("integers", 256 * peak + 255, 256 * bulk + 255)
    parts = (np.asarray(image.crop(box)) for box in strip_boxes(image))
    extremes = np.array([(part.min(), part.max()) for part in parts], float)
    if not (np.isfinite(extremes).all() and extremes.min() >= 0):
        raise ValueError(
            f"its values run from {extremes.min():g} to {extremes.max():g}, and must be finite and not negative"
        )
    bulk = float(np.quantile(np.asarray(_sample(image)), 0.999))
    return Levels("floats" if image.mode == "F" else "integers", float(extremes.max()), bulk)


def white_for(kind: str, peak: float) -> float:
    """The top of the least usual range that holds `peak`: 255, 1,023, 4,095 and so on, and for floats 1, 1/4, ..."""
    if kind == "floats" and peak <= 1:
        return 4.0 ** math.ceil(math.log(peak or 1, 4))
    white = 255 if kind == "integers" else 3
    while white < peak:
        white = 4 * white + 3
    return white


def strip_boxes(image: Image.Image) -> list[Box]:
    """Strips of about a million pixels, so that no step copies the whole of a large picture."""
    rows = 2**20 // image.width
    return [(0, top, image.width, min(top + rows, image.height)) for top in range(0, image.height, rows)]


def eight_bits(image: Any, picture: Picture, whites: dict[str, float]) -> Strips:
    """Decodes the picture and turns it upright. `whites` are the data set's, by kind."""
    deep, layout = is_deep(image, picture), _colour_layout(image)
    ImageOps.exif_transpose(image, in_place=True)
    if not deep:
        return image.crop
    white = _checked_white(levels(image, picture), whites)
    if layout is None:
        grey = _unpacked(image) if picture.packs_floats else image
        return lambda box: Image.fromarray(_scaled(np.asarray(grey.crop(box), np.float32), white))
    if white >= FULL_RANGE["integers"]:
        return image.crop
    low = _low_bytes(picture, layout)

    def strip(box: Box) -> Image.Image:
        pixels, rest = np.array(image.crop(box)), np.asarray(low.crop(box))
        rest = rest[..., 1:2] if layout.startswith("LA") else rest[..., :3]
        pixels[..., :3] = _scaled(np.float32(256) * pixels[..., :3] + rest, white)
        return Image.fromarray(pixels)

    return strip


def opaque(strips: Strips, image: Image.Image, mode: str) -> Strips:
    """`strips` of `image` in `mode`, on a background that hides none of it."""
    sample = _sample(image).convert("RGBA")
    if not sample.getchannel("A").getbbox() and len(sample.getcolors(1) or ()) != 1 and _is_clear(image):
        return lambda box: strips(box).convert("RGBA").convert(mode)  # Some programs leave an unused channel at 0.
    colour = _background(sample, mode)

    def laid(box: Box) -> Image.Image:
        strip = strips(box).convert("RGBA")
        return Image.alpha_composite(Image.new("RGBA", strip.size, colour), strip).convert(mode)

    return laid


def _is_clear(image: Image.Image) -> bool:
    return not any(image.crop(box).convert("RGBA").getchannel("A").getbbox() for box in strip_boxes(image))


def _background(sample: Image.Image, mode: str) -> str:
    """White, unless much of the outline of what is visible would be lost in it; then black, and else grey."""
    edges = ImageOps.expand(sample.getchannel("A"), 1).filter(ImageFilter.FIND_EDGES)
    weights = np.asarray(edges, float)[2:-2, 2:-2]  # The picture's own border is no outline.
    colours = np.atleast_3d(np.asarray(sample.convert(mode)))[1:-1, 1:-1]
    for name, lost in (("white", colours.min(-1) >= 255 - _NEAR), ("black", colours.max(-1) <= _NEAR)):
        if weights[lost].sum() <= _LOST_OUTLINE * weights.sum():
            return name
    return "gray"


def _sample(image: Image.Image) -> Image.Image:
    return image.resize((min(image.width, _SAMPLE_SIDE), min(image.height, _SAMPLE_SIDE)), Image.Resampling.NEAREST)


def _checked_white(found: Levels, whites: dict[str, float]) -> float:
    white = whites.get(found.kind, FULL_RANGE[found.kind])
    if found.peak > white:
        raise ValueError(f"its values reach {found.peak:g}, and {white:g} is white for this model's pictures")
    if found.kind not in whites and 0 < found.peak < white / 16:
        raise ValueError(
            f"its values stay within {found.peak:g} of {white:g}, and this model's other pictures do not tell which "
            "is white, so it must be saved in 8 bits"
        )
    return white


def _scaled(values: np.ndarray, white: float) -> np.ndarray:
    return np.rint(np.minimum(values * (255 / white), 255)).astype(np.uint8)


def _unpacked(image: Image.Image) -> Image.Image:
    if image.mode != "RGBA":
        raise ValueError("it does not hold the float32 pixels that its data set declares")
    return Image.frombytes("F", image.size, image.tobytes())


def _colour_layout(image: Any) -> str | None:
    """Pillow's name for how the file lays out its 16-bit colours, if it has such."""
    arguments = image.tile[0].args if image.tile else None
    layout = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    return str(layout) if _DEEP_COLOUR.fullmatch(str(layout)) else None


def _low_bytes(picture: Picture, layout: str) -> Image.Image:
    """Pillow decodes the high byte of each 16-bit colour. Told the opposite byte order, it gives the low one."""
    big = layout[-1] == "B" or (layout[-1] == "N" and sys.byteorder == "big")
    # Grey with alpha has no other order. Read as four channels, its second is the low byte.
    other = "RGBA" if layout.startswith("LA") else layout[:-1] + ("L" if big else "B")
    with open_header(picture) as image:
        _by_high_bytes(image)
        image.tile = [
            tile._replace(args=other if isinstance(tile.args, str) else (other, *tile.args[1:])) for tile in image.tile
        ]
        ImageOps.exif_transpose(image, in_place=True)
        return image


def _by_high_bytes(image: Any) -> None:
    """Has a PPM file of 16-bit colours decoded as other formats are. Pillow would round each to 8 bits."""
    if image.format == "PPM" and (tile := image.tile[0]).codec_name == "ppm" and tile.args == ("RGB", 2**16 - 1):
        image.tile = [tile._replace(codec_name="raw", args="RGB;16B")]

"""Turns a picture file, however it was saved, into pixels of one size."""

import dataclasses
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from robustlr.data._picture_files import Picture, check_is_one_picture, opened
from robustlr.data._tones import FULL_RANGE, Strips, eight_bits, opaque, strip_boxes

LARGEST_SIDE = 1024

_VERSION = 2  # A description without one is of version 1, which crops.
_BICUBIC = Image.Resampling.BICUBIC
_BORDER = "gray"
_CONVERTED_AT_ONCE = 2**24  # Pixels.
_TONES = (
    "Turn upright by EXIF; scale a picture of over 8 bits so that its kind's entry in whites is 255; lay a transparent "
    "one on white (on black if its outline is white, on grey if that is both)"
)
_STEPS = {
    "stretch": _TONES + "; convert to {mode}; resize the whole picture bicubically to the target",
    "pad": _TONES + "; convert to {mode}; resize bicubically to fit within the target, and centre on grey (128)",
    "crop": (
        "Turn upright by EXIF, lay on white, convert to {mode}, crop the centre to the target's proportions and resize "
        "bicubically (Pillow's ImageOps.fit)"
    ),
}
_LAST_STEPS = (
    ", and divide by 255. A JPEG is first decoded at the smallest of its scales that is twice the target "
    "(Image.draft). The model normalises for itself."
)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How all pictures of a data set become its inputs.

    Attributes:
        shape: `[height, width, 1 or 3]`.
        fit: `"stretch"` or `"pad"`; or `"crop"`, for a model whose description is of version 1.
        whites: The value that is white in its deep pictures, of `"integers"` and of `"floats"`.
    """

    shape: tuple[int, ...]
    fit: str = "stretch"
    whites: dict[str, float] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, preprocessing: dict[str, Any]) -> "Recipe":
        if (version := preprocessing.get("version", 1)) not in (1, _VERSION):
            raise ValueError(f"This model's pictures were prepared by a recipe of version {version}. Upgrade robustlr.")
        shape = preprocessing["height"], preprocessing["width"], preprocessing["channels"]
        return cls(shape, "crop") if version == 1 else cls(shape, preprocessing["fit"], preprocessing["whites"])

    def described(self) -> dict[str, Any]:
        """As a run's `preprocessing`."""
        height, width, channels = self.shape
        steps = _STEPS[self.fit].format(mode="grey" if channels == 1 else "RGB") + _LAST_STEPS
        description = {"kind": "picture", "height": height, "width": width, "channels": channels, "steps": steps}
        if self.fit == "crop":
            return description
        return description | {"version": _VERSION, "fit": self.fit, "whites": self.whites}

    def read(self, picture: Picture) -> np.ndarray:
        """uint8 of `shape`."""
        (height, width, channels), picture = self.shape, picture.fetched()
        mode = "L" if channels == 1 else "RGB"
        with opened(picture, 2 * max(height, width)) as image:
            if self.fit == "crop":
                return np.asarray(_cropped(image, mode, (width, height))).reshape(self.shape)
            check_is_one_picture(image)
            image.filename = ""  # Or Pillow maps an uncompressed file into memory, which scrambles a turned TIFF.
            strips = eight_bits(image, picture, self.whites)
            if image.has_transparency_data and image.mode[0] != "I" and not picture.packs_floats:
                strips = opaque(strips, image, mode)
            fitted = (_padded if self.fit == "pad" else _resized)(strips, image, mode, (width, height))
            return np.asarray(fitted).reshape(self.shape)


def crops(stored: dict[str, Any] | None) -> bool:
    """Whether a stored run's pictures are of version 1, which also knows no tables of names or rule for labels."""
    return stored is not None and stored["kind"] == "picture" and "version" not in stored


def for_pixels(shape: Any, bounds: Any, fit: str = "stretch") -> dict[str, Any] | None:
    """The `preprocessing` by which a model that is trained on arrays of pixels takes picture files too."""
    return Recipe(tuple(shape), fit).described() if bounds and len(shape) == 3 and shape[-1] in (1, 3) else None


def _resized(strips: Strips, image: Image.Image, mode: str, size: tuple[int, int]) -> Image.Image:
    """A large picture that must be converted is narrowed strip by strip, which changes only the rounding."""
    if strips == image.crop and image.mode == mode:
        return image.resize(size, _BICUBIC)
    if image.width * image.height <= _CONVERTED_AT_ONCE:
        return strips((0, 0, *image.size)).convert(mode).resize(size, _BICUBIC)
    narrow = Image.new(mode, (size[0], image.height))
    for box in strip_boxes(image):
        strip = strips(box).convert(mode)
        narrow.paste(strip.resize((size[0], strip.height), _BICUBIC), box[:2])
    return narrow.resize(size, _BICUBIC)


def _padded(strips: Strips, image: Image.Image, mode: str, size: tuple[int, int]) -> Image.Image:
    """As `ImageOps.pad`, but a thin picture keeps a pixel."""
    if image.width / image.height > size[0] / size[1]:
        inner = size[0], max(round(image.height / image.width * size[0]), 1)
    else:
        inner = max(round(image.width / image.height * size[1]), 1), size[1]
    padded, corner = Image.new(mode, size, _BORDER), (round((size[0] - inner[0]) / 2), round((size[1] - inner[1]) / 2))
    padded.paste(_resized(strips, image, mode, inner), corner)
    return padded


def _cropped(image: Image.Image, mode: str, size: tuple[int, int]) -> Image.Image:
    """Version 1 of the recipe."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode[0] in "IF":
        values, full = np.asarray(image, np.float32), FULL_RANGE["floats" if image.mode == "F" else "integers"]
        if not (values.min() >= 0 and values.max() <= full):
            raise ValueError(
                f"its values run from {values.min():g} to {values.max():g}, and must be within 0 and {full:g}"
            )
        image = Image.fromarray(np.rint(values * (255 / full)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert(mode)
    return image if image.size == size else ImageOps.fit(image, size, _BICUBIC)

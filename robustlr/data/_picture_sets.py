"""Chooses one recipe for all pictures of a source, and reads them by it."""

import contextlib
import dataclasses
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from robustlr.data._picture_files import Picture, opened, upright_size
from robustlr.data._pictures import Recipe
from robustlr.data._source import Reading, some
from robustlr.data._stream import Stream, for_each, held
from robustlr.data._tones import FULL_RANGE, Levels, is_deep, levels, white_for

_DEFAULT_SIDE = 128  # ResNets lose a little against 224, and train three times as fast.
_SAMPLED = 256
_LIKE_PROPORTIONS = 1.1
_DARK = 1 / 64  # Of white. It leaves a picture four levels.


class Pictures(NamedTuple):
    """All pictures of a source, as an array or a `Stream`, and the rest as in `Dataset`."""

    x: Any
    preprocessing: dict[str, Any]
    notes: tuple[str, ...]


def read_pictures(
    picture: Callable[[int], Picture], count: int, public: np.ndarray | None, reading: Reading, name: str, channels: int
) -> Pictures:
    """`public` numbers those that may decide the recipe, under a budget. `name` is the `Stream`'s."""
    if (stored := reading.stored) and stored["kind"] == "picture":
        recipe, notes = Recipe.of(stored), tuple[str, ...]()
        if reading.image_size:
            recipe = dataclasses.replace(recipe, shape=(reading.image_size, reading.image_size, recipe.shape[-1]))
    else:
        deciding = range(count) if public is None else public.tolist()
        recipe, notes, stored = *_choose(picture, deciding, reading.image_size, channels), None
    everything = Stream(lambda number: recipe.read(picture(number)), np.arange(count), recipe.shape, name)
    return Pictures(held(everything, reading.stream), (stored or {}) | recipe.described(), notes)


def _choose(
    picture: Callable[[int], Picture], numbers: Sequence[int], side: int | None, channels: int
) -> tuple[Recipe, tuple[str, ...]]:
    """A sample tells the size. If it has a deep picture, all are decoded for the depth."""
    if not numbers:
        raise ValueError("No picture is public, so none may decide their size. Add a dev or test part.")
    sample, found = numbers[:: -(-len(numbers) // _SAMPLED)], {}

    def look(place: int) -> None:
        # Where the size is given, a damaged picture can wait for its turn.
        with (
            contextlib.suppress(*[ValueError] if side else []),
            opened(file := picture(sample[place]).fetched()) as image,
        ):
            found[place] = is_deep(image, file), upright_size(image)

    for_each(len(sample), look)
    (height, width), fit, notes = _geometry([size for _, size in found.values()], side)
    whites, told = _whites(picture, numbers) if any(deep for deep, _ in found.values()) else ({}, [])
    return Recipe((height, width, channels), fit, whites), (*notes, *told)


def _geometry(sizes: list[tuple[int, int]], side: int | None) -> tuple[tuple[int, int], str, list[str]]:
    """Pictures of like proportions are all stretched alike. Stretching others would change their shapes at random."""
    narrow, wide = np.quantile([width / height for height, width in sizes] or [1], [0.05, 0.95])
    fit = "stretch" if wide <= _LIKE_PROPORTIONS * narrow else "pad"
    if side:
        return (side, side), fit, []
    if len(set(sizes)) == 1 and max(sizes[0]) <= _DEFAULT_SIDE:
        return sizes[0], fit, []
    height, width = statistics.median_low((math.prod(size), size) for size in sizes)[1]
    typical = math.isqrt(height * width)
    side = min(typical // 32 * 32 or typical, _DEFAULT_SIDE)
    note = f"Pictures are scaled whole to {side} x {side}, from a typical {width} x {height}"
    note += ", and keep their proportions on grey." if fit == "pad" else "."
    return (side, side), fit, [f"{note} --image-size sets another size."]


def _whites(picture: Callable[[int], Picture], numbers: Sequence[int]) -> tuple[dict[str, float], list[str]]:
    """One white for all pictures of a kind, so that a darker picture stays darker."""
    found: dict[int, tuple[Levels, str]] = {}

    def measure(place: int) -> None:
        with opened(file := picture(numbers[place]).fetched()) as image:
            if is_deep(image, file):
                found[place] = levels(image, file), file.name

    for_each(len(numbers), measure)
    whites, notes = {}, []
    for kind in FULL_RANGE:
        if not (own := [found[place] for place in sorted(found) if found[place][0].kind == kind]):
            continue
        brightest, name = max(own)
        whites[kind] = white = white_for(kind, brightest.peak)
        dark = [name for each, name in own if 0 < each.bulk < _DARK * white and white != 255]
        if 2 * len(dark) > len(own):
            raise ValueError(
                f"Most of the deep pictures, such as {dark[0]}, would be almost black, as the values of {name} reach "
                f"{brightest.peak:g}. Bring all to one range, or save them in 8 bits."
            )
        notes.append(f"In pictures of deep {kind}, {white:,} is white.")
        notes += [f"That leaves almost black: {some(dark)}."] * bool(dark)
    return whites, notes

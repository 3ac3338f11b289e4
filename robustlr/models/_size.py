"""Limits on a model's size. They are checked on shapes, before any weight exists."""

import math
from collections.abc import Sequence

import psutil

MOST_PARAMETERS = 2 * 10**9
MOST_TEXT_PARAMETERS = 20 * 10**9
MOST_LAYERS = 1000
MOST_INPUT_VALUES = 10**8


def check_parameters(name: str, count: int, *, most: int = MOST_PARAMETERS, copies: int = 2) -> None:
    """`count` may be a lower bound. Drawing or reading weights takes room for two `copies` of them."""
    size = f"model {name!r} would have at least {count:,} parameters"
    remedy = "Choose a smaller model, width or input."
    if count > most:
        raise ValueError(f"{size}; the limit is {most:,}. {remedy}")
    if (needed := 4 * copies * count) > (memory := psutil.virtual_memory().total):
        raise ValueError(f"{size}, which need {needed / 1e9:.1f} GB; this machine has {memory / 1e9:.1f} GB. {remedy}")


def check_depth(name: str, depth: int) -> None:
    if depth > MOST_LAYERS:
        raise ValueError(f"model {name!r} has {depth:,} layers; the limit is {MOST_LAYERS:,}. Choose a shallower one.")


def check_input(shape: Sequence[int]) -> None:
    if math.prod(map(int, shape)) > MOST_INPUT_VALUES:
        raise ValueError(
            f"An example of shape {tuple(shape)} is past a model's limit of {MOST_INPUT_VALUES:,} values. Make the "
            "inputs smaller; for pictures, give --image-size."
        )

"""The limits on what arrays and pictures may take in memory. They are checked before anything is decoded."""

import math
from collections.abc import Sequence

import psutil

_ALWAYS_UNZIPPED = 2**29  # Bytes.
_MOST_COMPRESSION = 200


def declared_bytes(shape: Sequence[int], itemsize: int) -> int:
    """An axis of length 0 counts as 1, or it would hide any number of empty examples."""
    return math.prod(max(length, 1) for length in shape) * max(itemsize, 1)


def check_fits(what: str, size: int, remedy: str) -> None:
    if size > (most := psutil.virtual_memory().total // 2):
        raise ValueError(
            f"{what} would take {size / 2**30:,.1f} GiB, and the limit is half of this machine's memory, "
            f"{most / 2**30:,.1f} GiB. {remedy}."
        )


def check_unzipped(what: str, size: int, stored: int) -> None:
    """`size` is what files of `stored` bytes declare."""
    if size > max(_ALWAYS_UNZIPPED, _MOST_COMPRESSION * stored):
        raise ValueError(
            f"{what} would take {size:,} bytes, from {stored:,} on disk. Above {_ALWAYS_UNZIPPED // 2**20} MiB the "
            f"limit is {_MOST_COMPRESSION} times as many. Copy the data again, or save it without compression."
        )
    check_fits(what, size, "Take fewer examples, or save pictures as files, which stream")

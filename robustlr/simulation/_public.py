"""Reads the rows of a party that holds only public ones."""

from typing import Any

import numpy as np

from robustlr.options import JointOptions
from robustlr.simulation._rows import Rows, _natural, _pool


def public_rows(config: JointOptions, stored: dict[str, Any] | None) -> Rows:
    """A source's dev and test parts or, if it has neither, all of it. `train` is empty."""
    pool = _pool(config, None, stored["data"] if stored else None)
    parts = pool.columns["part"]
    held = [pool.take(parts == name) for name in ("validation", "test") if name in parts] or [pool]
    classes: tuple[str, ...] = ()
    if pool.task == "classification":
        labels = {label for own in held for label in own.columns["label"].tolist()}
        if len(classes := pool.classes or tuple(sorted(labels, key=_natural))) < 2:
            raise ValueError(f"--data needs a public row of each class, invented if need be. All are {min(labels)!r}.")
    return Rows(pool.take(np.zeros(0, int)), held[0], held[-1], classes)

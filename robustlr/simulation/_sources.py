"""Reads a federated run's sources, as text or as arrays."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from robustlr.data import (
    Columns,
    Pool,
    PublicSplit,
    Reading,
    array_pool,
    exists,
    holds_pictures,
    parts_named,
    table_files,
    text_pool,
)
from robustlr.options import TEXT_ONLY, JointOptions
from robustlr.runtime import as_path


def read_pool(config: JointOptions, public: PublicSplit | None, facts: dict[str, Any] | None) -> Pool:
    for source in config.data:
        if not exists(source):
            raise ValueError(f"--data must be 'digits', tfds:NAME, a file or a folder; {source!r} does not exist.")
        if (
            len(config.data) > 1
            and as_path(source).is_file()
            and parts_named(Path(os.path.basename(source))) - {"train"}
        ):
            raise ValueError(
                f"Several --data are one client each, but {source!r} is named like held-out rows. Put it in one "
                "folder with the training file, and pass that folder; or rename it."
            )
    if len(set(map(os.path.realpath, config.data))) < len(config.data):
        raise ValueError("--data names one source twice, which would spend its rows' budget twice.")
    first = config.data[0]
    reading = Reading(label=config.label, encoding=config.encoding, person_column=config.person_column, public=public)
    tables = first != "digits" and bool(table_files(first))
    if tables and ("input_shape" not in facts if facts else config.text or not holds_pictures(first, reading)):
        roles = config.text, config.label, config.client_column, config.partition_by
        wanted = Columns(config.task, *roles, config.encoding, config.person_column)
        return text_pool(config.data, wanted, public, facts["classes"] if facts else ())
    config.refuse(TEXT_ONLY, f"is for text, and {first!r} holds none.")
    classes, prepared = (facts["classes"], facts["preprocessing"]) if facts else ((), None)
    return array_pool(
        config.data,
        public,
        classes,
        prepared,
        label=config.label,
        encoding=config.encoding,
        person=config.person_column,
    )


def numbers_first(value: Any) -> tuple[float, str]:
    """Whole numbers first, by size."""
    return int(value) if str(value).removeprefix("-").isdecimal() else np.inf, str(value)

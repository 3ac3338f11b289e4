"""The options that say how data is read and split."""

import dataclasses

from robustlr.options._fields import Options, option
from robustlr.options._run import RunOptions

MARKS = {"point": ".", "comma": ","}
USUAL_TOKENS = 256
TEXT_READING = "text", "max_tokens"


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncodingOptions(Options):
    """Data."""

    encoding: str | None = option("a text table's encoding, such as cp1250 (default: detected)")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableOptions(EncodingOptions):
    """Data."""

    decimal: str | None = option("a table's decimal mark, where its numbers leave it open", choices=tuple(MARKS))


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelOptions(Options):
    """Data."""

    label: str | None = option("a table's target column (default: label)")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextColumnOptions(Options):
    """Data."""

    text: tuple[str, ...] | None = option("a table's column of text, or the two of a pair")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataOptions(LabelOptions, TextColumnOptions, TableOptions, RunOptions):
    """Data."""

    data: str = option(
        "digits, tfds:NAME, a folder of pictures by class or of IDX files, or tables, .txt or .npz files",
        "digits",
        common=True,
    )
    task: str = option("classification, regression or language-model (default: what the data and the model suggest)")
    max_tokens: int | None = option(
        f"longer texts are cut, and running text goes in windows of this length (default: {USUAL_TOKENS}; a language "
        "model's own limit, up to 2048)",
        low=8,
    )
    ignore: tuple[str, ...] | None = option("columns that are no features")
    include: tuple[str, ...] | None = option("columns that are features, though they look like ids")
    image_size: int | None = option("the side that pictures are brought to (default: their own, up to 128)")
    stream: bool | None = option("read pictures batch by batch (default: if they would take over 2 GiB)")
    validation: float = option("the share of training examples held out", 0.1, below=1)
    augment: str = option(
        "random shifts, mirror images, or both (default: shift for colour images of 24 pixels and up, else none)",
        choices=("none", "shift", "flip", "shift-flip", "crop-flip"),
    )

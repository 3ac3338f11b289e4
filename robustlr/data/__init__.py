"""Labelled data, read and checked."""

from robustlr.data._assemble import check_train_is_named, divided, lists_classes
from robustlr.data._dataset import (
    TEST_SHARE,
    Dataset,
    Split,
    as_inputs,
    channel_statistics,
    fingerprint,
    hold_out,
    public_view,
)
from robustlr.data._labels import plain_label
from robustlr.data._listing import printable
from robustlr.data._load import exists, holds_pictures, load, read_source
from robustlr.data._pictures import for_pixels
from robustlr.data._pool import Pool, array_pool, table_files
from robustlr.data._public_rows import PublicSplit, check_classes_are_public, check_declared
from robustlr.data._source import READING, Quantity, Reading, Shard, Target, discreetly, parts_named, some
from robustlr.data._stream import select
from robustlr.data._text import Columns, text_pool
from robustlr.data._traits import default_radii, image_side, is_colour
from robustlr.data._unlabelled import read_inputs

__all__ = ["Dataset", "Split", "load"]

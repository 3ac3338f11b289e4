"""Labelled data, read and checked."""

from robustlr.data._assemble import check_enough_people, check_train_is_named, divided, lists_classes, people_in
from robustlr.data._batching import Batch, batches_by_length, in_order, scoring_batches, training_batches, width_ladder
from robustlr.data._cells import column_name
from robustlr.data._dataset import (
    TEST_SHARE,
    UNLABELLED,
    Dataset,
    Split,
    as_inputs,
    channel_statistics,
    fingerprint,
    hold_out,
    public_view,
)
from robustlr.data._for_model import read_for_model
from robustlr.data._labels import PRETRAINING_CLASSES, numbered, places_by_name, plain_label
from robustlr.data._listing import printable
from robustlr.data._load import exists, holds_pictures, load, read_source
from robustlr.data._pictures import for_pixels
from robustlr.data._pool import Pool, array_pool, table_files
from robustlr.data._public_rows import PublicSplit, check_classes_are_public, check_declared
from robustlr.data._source import READING, Quantity, Reading, Shard, Target, discreetly, parts_named, some
from robustlr.data._stream import select
from robustlr.data._text import Columns, holds_only_text, text_pool
from robustlr.data._text_splits import (
    check_learnable,
    divided_rows,
    divided_windows,
    has_label_column,
    label_numbers,
    read_running_text,
    read_texts,
)
from robustlr.data._tokens import PADDING, is_text, pack, text_lengths, unpack
from robustlr.data._traits import default_radii, image_side, is_colour
from robustlr.data._unlabelled import read_inputs, read_new_texts

__all__ = ["Dataset", "Split", "load"]

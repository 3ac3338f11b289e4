"""Reads a data set that TensorFlow Datasets has prepared. It needs no TensorFlow, and fetches nothing."""

import contextlib
import os
import shlex
from collections.abc import Iterator
from typing import Any

import numpy as np
from etils import epath

from robustlr.data._labels import check_class_count
from robustlr.data._picture_files import Picture
from robustlr.data._picture_sets import read_pictures
from robustlr.data._records import open_records
from robustlr.data._source import PARTS, Reading, Shard, some
from robustlr.data._stream import select

PREFIX = "tfds:"


def read_tfds(name: str, reading: Reading) -> list[Shard]:
    """`name` is a data set's, or the folder that holds its dataset_info.json."""
    import tensorflow_datasets as tfds  # Slow to import.
    from tensorflow_datasets.proto import tf_example_pb2

    reading.check_only("a TFDS data set", "label", "image_size", "stream")
    builder = _builder(name)
    features, supervised = builder.info.features, builder.info.supervised_keys or (None, None)
    image = _key(name, features, tfds.features.Image, supervised[0], "picture")
    label = _key(name, features, tfds.features.ClassLabel, reading.label or supervised[1], "class label")
    if reading.label not in (None, label):
        raise ValueError(f"--label must be a class label of {PREFIX}{name}, such as {label}; got {reading.label!r}.")
    check_class_count(features[label].num_classes or 0, f"{PREFIX}{name}")

    def fields(record: bytes) -> Any:
        return tf_example_pb2.Example.FromString(record).features.feature

    with _intact(name, builder):
        splits = {split: open_records(builder, split) for split in builder.info.splits if split in PARTS}
        labels = {
            split: np.fromiter((fields(record)[label].int64_list.value[0] for record in records), np.int64)
            for split, records in splits.items()
        }
        for split, y in labels.items():
            if len(y) != (promised := builder.info.splits[split].num_examples):
                raise OSError(f"its {split} split does not have the {promised:,} examples that it lists")
    labels = {split: y for split, y in labels.items() if (y >= 0).any()}  # Some test splits keep their labels secret.
    if not labels:
        raise ValueError(f"{PREFIX}{name} has no labelled train split, only {some(list(builder.info.splits))}.")
    owners = np.repeat(np.arange(len(labels)), [len(y) for y in labels.values()])
    order, starts = list(labels), np.cumsum([0, *map(len, labels.values())])
    floats = features[image].np_dtype == np.float32

    def picture(number: int) -> Picture:
        split, place = order[owners[number]], int(number - starts[owners[number]])
        with _intact(name, builder):
            content = fields(splits[split][place])[image].bytes_list.value[0]
        return Picture(content, f"example {place} of {name}'s {split} split", floats)

    parts = {
        split: "dev" if PARTS[split] == "validation" and "test" not in labels else PARTS[split] for split in labels
    }
    labelled, public = np.flatnonzero(np.concatenate(list(labels.values())) >= 0), None
    if reading.public:
        public = labelled[reading.public([parts[order[owner]] for owner in owners[labelled]], None)]
    channels = 1 if features[image].shape[-1] == 1 else 3
    x, preprocessing, notes = read_pictures(picture, len(owners), public, reading, builder.info.full_name, channels)
    if others := [split for split in builder.info.splits if split not in labels]:
        notes += (f"Left out, as unlabelled or of no known use: the splits {some(others)}.",)
    classes = np.array(features[label].names)
    return [
        Shard(
            parts[split],
            select(x, starts[index] + np.flatnonzero(y >= 0)),
            y[y >= 0],
            f"the {split} split of {PREFIX}{name}",
            classes,
            preprocessing,
            notes,
        )
        for index, (split, y) in enumerate(labels.items())
    ]


def _builder(name: str) -> Any:
    from tensorflow_datasets.core import constants, read_only_builder, registered
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True  # Or it would look for its own public bucket.
    root = os.environ.get("TFDS_DATA_DIR")
    try:
        if name and (folder := epath.Path(name).expanduser() / "dataset_info.json").exists():
            return read_only_builder.builder_from_directory(folder.parent)
        return read_only_builder.builder_from_files(name, data_dir=root)
    except (registered.DatasetNotFoundError, ValueError, FileNotFoundError):
        raise ValueError(
            f"{PREFIX}{name} is not prepared in {root or constants.DATA_DIR} (TFDS_DATA_DIR). Preparing needs "
            f"TensorFlow, once: pip install tensorflow && tfds build {shlex.quote(name)} "
            "--file_format=array_record"
        ) from None


def _key(name: str, features: Any, kind: type, preferred: Any, what: str) -> str:
    keys = [key for key, feature in getattr(features, "items", {}.items)() if isinstance(feature, kind)]
    if not keys:
        raise ValueError(f"{PREFIX}{name} must be pictures with class labels, but it has no {what}.")
    return next(key for key in (preferred, "image", "label", keys[0]) if key in keys)


@contextlib.contextmanager
def _intact(name: str, builder: Any) -> Iterator[None]:
    try:
        yield
    except ConnectionError:
        raise
    except Exception as error:  # Protocol buffers, ArrayRecord and Arrow each raise their own.
        raise ValueError(f"{PREFIX}{name} is damaged in {builder.data_dir}: {error}. Prepare it again.") from None

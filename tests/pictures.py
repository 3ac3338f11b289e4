"""Small pictures, in folders and in prepared TFDS data sets."""

import json
import struct
import zlib

import numpy as np
from PIL import Image

from robustlr import data
from robustlr.data._picture_files import Picture
from robustlr.data._pictures import Recipe

CLASSES = "bus", "car", "train"


def drawn(number, height=12, width=16):
    """Smooth, without symmetry, and brightest in the channel of its class."""
    rows, columns = np.meshgrid(np.linspace(0, 1, height), np.linspace(0, 1, width), indexing="ij")
    levels = np.random.default_rng(number).uniform(0, 40, 3) + 110 * (np.arange(3) == number % 3)
    return np.rint(levels + (70 * rows + 30 * columns)[..., None]).astype(np.uint8)


def write_folder(root, numbers=range(30), **size):
    for number in numbers:
        (folder := root / CLASSES[number % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(drawn(number, **size)).save(folder / f"{number}.png")
    return root


def blank_dataset(classes, side=32):
    """Black pictures, for plans that are made and never run."""
    images = data.Split(np.broadcast_to(np.uint8(0), (1024, side, side, 3)), np.arange(1024, dtype=np.int32) % classes)
    return data.Dataset(images, images, images, tuple(map(str, range(classes))), (0.0, 1.0))


def prepare_tfds(root, file_format="array_record"):
    """The data set `vehicles`, whose test split has no labels. It gives the version's folder."""
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True

    with tfds.core.registered.skip_registration():

        class Vehicles(tfds.core.GeneratorBasedBuilder):
            VERSION = tfds.core.Version("1.0.0")

            def _info(self):
                features = {
                    "photo": tfds.features.Image(),
                    "kind": tfds.features.ClassLabel(names=CLASSES),
                    "parity": tfds.features.ClassLabel(num_classes=2),
                }
                return self.dataset_info_from_configs(
                    features=tfds.features.FeaturesDict(features),
                    supervised_keys=("photo", "kind"),
                    disable_shuffling=True,
                )

            def _split_generators(self, dl_manager):
                spans = {"train": range(30), "validation": range(30, 39), "test": range(39, 42)}
                return {split: self._generate_examples(numbers, split) for split, numbers in spans.items()}

            def _generate_examples(self, numbers, split):
                for n in numbers:
                    kind, parity = (-1, -1) if split == "test" else (n % 3, n % 2)
                    yield n, {"photo": Image.fromarray(drawn(n)), "kind": kind, "parity": parity}

    builder = Vehicles(data_dir=root, file_format="array_record")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    if file_format == "tfrecord":
        _as_tfrecords(builder.data_path)
    return builder.data_path


def _as_tfrecords(folder):
    """TFDS writes these only through TensorFlow, so TensorBoard's writer of the same framing does."""
    from array_record.python.array_record_data_source import ArrayRecordDataSource
    from tensorboardX.record_writer import RecordWriter

    for path in list(folder.glob("*.array_record-*")):
        records, writer = (
            ArrayRecordDataSource([str(path)]),
            RecordWriter(str(path).replace(".array_record-", ".tfrecord-")),
        )
        for number in range(len(records)):
            writer.write(records[number])
        writer.close()
        path.unlink()
    info = folder / "dataset_info.json"
    info.write_text(info.read_text().replace('"array_record"', '"tfrecord"'))


def idx(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


def deep_png(pixels):
    """A PNG of 16 bits in 2, 3 or 4 channels, which Pillow cannot write."""
    height, width, channels = pixels.shape
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    header = struct.pack(">2I5B", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def deep_tiff(pixels, *, zipped=False):
    """A little-endian TIFF of 16-bit colours, in one strip. Channels beyond the third have no stated meaning."""
    (height, width, channels), content = pixels.shape, pixels.astype("<u2").tobytes()
    content = zlib.compress(content) if zipped else content
    tags = {256: width, 257: height, 258: 16, 259: 8 if zipped else 1, 262: 2, 273: 8, 277: channels, 278: height}
    tags |= {279: len(content)} | ({338: 0} if channels > 3 else {})
    entries = b"".join(struct.pack("<2H2I", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(content)) + content + struct.pack("<H", len(tags)) + entries + bytes(4)


def write_tfrecords(folder, feature, pictures):
    """A prepared TFDS set of these encoded pictures, which are of two classes in turn. It gives its one shard."""
    import tensorflow_datasets as tfds
    from tensorboardX.record_writer import RecordWriter
    from tensorflow_datasets.proto import tf_example_pb2

    folder.mkdir(parents=True)
    features = {"image": tfds.features.Image(**feature), "label": tfds.features.ClassLabel(num_classes=2)}
    tfds.features.FeaturesDict(features).save_config(str(folder))
    splits = [{"name": "train", "shardLengths": [str(len(pictures))]}]
    info = {"name": "scans", "version": "1.0.0", "fileFormat": "tfrecord", "splits": splits}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    writer = RecordWriter(str(shard := folder / "scans-train.tfrecord-00000-of-00001"))
    for number, picture in enumerate(pictures):
        example = tf_example_pb2.Example()
        example.features.feature["image"].bytes_list.value.append(picture)
        example.features.feature["label"].int64_list.value.append(number % 2)
        writer.write(example.SerializeToString())
    writer.close()
    return shard


def read_picture(file, name, shape):
    """One picture, with no data set to tell its depth."""
    return Recipe(shape).read(Picture(file, name))

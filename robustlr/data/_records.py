"""Random access to the serialised examples of a prepared TFDS split, without TensorFlow."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any

import google_crc32c
import numpy as np
from etils import epath

_HEADER, _FOOTER = 12, 4  # A TFRecord is its length and a checksum, the bytes, and another checksum.
_LARGEST_RECORD = 2**28
_CHECKSUM_OFFSET = 0xA282EAD8


class TFRecords:
    """The records of some files, by their number. Opening them reads each record's length, and all is verified."""

    def __init__(self, paths: Sequence[epath.Path]) -> None:
        spans = list(map(_spans, paths))
        self._paths, self._spans = paths, np.concatenate(spans)
        self._ends = np.cumsum(list(map(len, spans)))

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, number: int) -> bytes:
        start, length = self._spans[number].tolist()
        with self._paths[int(np.searchsorted(self._ends, number, "right"))].open("rb") as file:
            return _record(file, start, length)

    def __iter__(self) -> Iterator[bytes]:
        """Opens each file once, which in a bucket is one request for many records."""
        for path, spans in zip(self._paths, np.split(self._spans, self._ends[:-1]), strict=True):
            with path.open("rb") as file:
                for start, length in spans.tolist():
                    yield _record(file, start, length)


def open_records(builder: Any, split: str) -> Any:
    """Something with a length, whose items are bytes."""
    from tensorflow_datasets.core import decode

    if builder.info.file_format is None or builder.info.file_format.value == "tfrecord":
        return TFRecords([epath.Path(path) for path in builder.info.splits[split].filepaths])
    return builder.as_data_source(split, deserialize_method=decode.DeserializeMethod.RAW_BYTES)


def _spans(path: epath.Path) -> np.ndarray:
    spans, position, size = [], 0, path.stat().length
    with path.open("rb") as file:
        while position < size:
            file.seek(position)
            header: Any = file.read(_HEADER)
            length = struct.unpack_from("<Q", header)[0] if len(header) == _HEADER else size
            spans.append((position + _HEADER, length))
            if (position := position + _HEADER + length + _FOOTER) > size:
                raise OSError(f"{path} is cut short")
            if _checksum(header[:8]) != header[8:]:
                raise OSError(f"the length of record {len(spans) - 1} of {path} has a wrong checksum")
            if length > _LARGEST_RECORD:
                raise OSError(f"{path} has a record of over {_LARGEST_RECORD // 2**20} MiB")
    return np.array(spans, np.int64).reshape(-1, 2)


def _record(file: Any, start: int, length: int) -> bytes:
    file.seek(start)
    content = file.read(length)
    if _checksum(content) != file.read(_FOOTER):
        raise OSError(f"the record at byte {start - _HEADER:,} of a file has a wrong checksum")
    return content


def _checksum(content: bytes) -> bytes:
    """CRC-32C, rotated by 15 bits and offset, as the format has it."""
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + _CHECKSUM_OFFSET) % 2**32)

"""Random access to the serialised examples of a prepared TFDS split, without TensorFlow."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath

_HEADER, _FOOTER = 12, 4  # A TFRecord is its length and a checksum, the bytes, and another checksum.


class TFRecords:
    """The records of some files, by their number. Opening them reads each record's length."""

    def __init__(self, paths: Sequence[epath.Path]) -> None:
        spans = list(map(_spans, paths))
        self._paths, self._spans = paths, np.concatenate(spans)
        self._ends = np.cumsum(list(map(len, spans)))

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, number: int) -> bytes:
        start, length = self._spans[number].tolist()
        with self._paths[int(np.searchsorted(self._ends, number, "right"))].open("rb") as file:
            file.seek(start)
            return file.read(length)  # type: ignore[return-value]

    def __iter__(self) -> Iterator[bytes]:
        """Opens each file once, which in a bucket is one request for many records."""
        for path, spans in zip(self._paths, np.split(self._spans, self._ends[:-1]), strict=True):
            with path.open("rb") as file:
                for start, length in spans.tolist():
                    file.seek(start)
                    yield file.read(length)  # type: ignore[misc]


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
    return np.array(spans, np.int64).reshape(-1, 2)

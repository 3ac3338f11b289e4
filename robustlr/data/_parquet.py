"""Reads a Parquet file, a batch of rows at a time."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from robustlr.data._cells import BLOCK_CELLS, NULL, NUMBER, TEXT, Block, cell_of, check_bytes, check_shape
from robustlr.data._delimited import checked_header

_MOST_LISTED = 2**24  # Values in lists, which a few bytes can stand for.
_LARGEST_BATCH = 2**26  # Bytes of text.


def read_parquet(path: Path, file: IO[bytes]) -> tuple[list[str], Iterator[Block]]:
    with _reading(path):
        facts = pq.read_metadata(file)
    check_shape(path, facts.num_rows, facts.num_columns)
    groups = [facts.row_group(number) for number in range(facts.num_row_groups)]
    pieces = (group.column(place) for group in groups for place in range(facts.num_columns))
    size, values = np.sum([(0, 0), *((piece.total_uncompressed_size, piece.num_values) for piece in pieces)], 0)
    check_bytes(path, size)
    if values - facts.num_rows * facts.num_columns > _MOST_LISTED:
        raise ValueError(f"{str(path)!r} has over {_MOST_LISTED:,} values in lists, the limit. Save them as .npz.")
    # As a dictionary, a text that many rows repeat can be measured before it is copied for each.
    texts = [leaf.path for leaf in map(facts.schema.column, range(facts.num_columns)) if _is_text(leaf)]
    with _reading(path):
        reader = pq.ParquetFile(file, metadata=facts, read_dictionary=texts, buffer_size=2**14, pre_buffer=False)
        names = [name for name in reader.schema_arrow.names if name.strip() and not re.match(r"__index_level_", name)]
    return checked_header(path, 1, names), _blocks(path, reader, names)


def _is_text(leaf: Any) -> bool:
    return leaf.physical_type == "BYTE_ARRAY"


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, OverflowError, UnicodeError) as error:
        raise ValueError(f"Cannot read {str(path)!r} as Parquet: {error!s:.120}. Copy it again.") from None


def _blocks(path: Path, reader: pq.ParquetFile, names: list[str]) -> Iterator[Block]:
    done = total = 0
    with _reading(path):
        for batch in (
            reader.iter_batches(max(BLOCK_CELLS // max(len(names), 1), 128), use_threads=False) if names else ()
        ):
            batch = batch.select(names)
            check_bytes(path, total := total + (size := sum(map(_text_bytes, batch.columns))))
            step = max(len(batch) * _LARGEST_BATCH // max(size, _LARGEST_BATCH), 1)
            for start in range(0, len(batch), step):
                piece = batch.slice(start, step)
                lines = done + start + 1 + np.arange(len(piece))
                kinds, texts = zip(*(_cells(path, lines, column) for column in piece.columns), strict=True)
                yield Block(lines, np.array(kinds, np.uint8), pa.concat_arrays(texts))
            done += len(batch)


def _text_bytes(array: pa.Array) -> int:
    if pa.types.is_dictionary(array.type) and not pa.types.is_primitive(array.type.value_type):
        return pc.sum(pc.binary_length(array.dictionary).take(array.indices), min_count=0).as_py()
    if pa.types.is_struct(array.type):
        return sum(map(_text_bytes, array.flatten()))
    if pa.types.is_map(array.type):
        return _text_bytes(array.values)
    return _text_bytes(array.flatten()) if pa.types.is_nested(array.type) else 0


def _cells(path: Path, lines: np.ndarray, array: pa.Array) -> tuple[Any, pa.Array]:
    array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
    is_number = pa.types.is_integer(array.type) or pa.types.is_floating(array.type) or pa.types.is_decimal(array.type)
    if is_number or array.type in (pa.string(), pa.large_string()):
        kinds = np.where(array.is_null().to_numpy(zero_copy_only=False), NULL, NUMBER if is_number else TEXT)
        text = array.cast(pa.string())
        return kinds, text.fill_null("") if text.null_count else text
    cells = [cell_of(path, line, value) for line, value in zip(lines, array.to_pylist(), strict=True)]
    return [kind for kind, _ in cells], pa.array([text for _, text in cells], pa.string())

"""Reads a Parquet file, some columns and rows at a time."""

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
from robustlr.data._strips import Strips

_MOST_LISTED = 2**24  # Values in lists, which a few bytes can stand for.
_LARGEST_BATCH = 2**26  # Bytes of text.
_LARGEST_FOOTER = 2**25  # Bytes. It describes each column of each row group, and is far larger in memory.
_READERS_BYTES = 2**22  # For the columns that are read together.


def read_parquet(path: Path, file: IO[bytes]) -> tuple[list[str], Iterator[Block]]:
    _check_footer(path, file)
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


def _check_footer(path: Path, file: IO[bytes]) -> None:
    file.seek(max(file.seek(0, 2) - 8, 0))
    if (end := file.read()).endswith(b"PAR1") and int.from_bytes(end[:4], "little") > _LARGEST_FOOTER:
        raise ValueError(
            f"{str(path)!r} describes its columns in over {_LARGEST_FOOTER // 2**20} MiB, the limit. Save it with "
            "fewer row groups, or as .npz shards."
        )


def _is_text(leaf: Any) -> bool:
    return leaf.physical_type == "BYTE_ARRAY"


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, OverflowError, UnicodeError) as error:
        raise ValueError(f"Cannot read {str(path)!r} as Parquet: {error!s:.120}. Copy it again.") from None


def _blocks(path: Path, reader: pq.ParquetFile, names: list[str]) -> Iterator[Block]:
    """Each column that is being read holds buffers, a page and a dictionary, so only some are read together."""
    width = max(_READERS_BYTES // (2**15 + 16 * reader.metadata.num_rows), 1)
    groups = [names[start : start + width] for start in range(0, len(names), width)]
    strips, total = Strips(path, len(names)), 0

    def blocks(group: list[str]) -> Iterator[Block]:
        nonlocal total
        done = 0
        for batch in reader.iter_batches(BLOCK_CELLS // width, columns=group, use_threads=False):
            batch = batch.select(group)
            check_bytes(path, total := total + (size := sum(map(_text_bytes, batch.columns))))
            step = max(len(batch) * _LARGEST_BATCH // max(size, _LARGEST_BATCH), 1)
            for start in range(0, len(batch), step):
                yield _block(path, batch.slice(start, step), done + start)
            done += len(batch)
        if done != reader.metadata.num_rows:
            raise OSError("a column has another number of rows")

    with _reading(path):
        for group in groups:
            strips.add(blocks(group))
    yield from strips


def _block(path: Path, batch: pa.RecordBatch, done: int) -> Block:
    lines = done + 1 + np.arange(len(batch))
    kinds, texts = zip(*(_cells(path, lines, column) for column in batch.columns), strict=True)
    return Block(lines, np.array(kinds, np.uint8), pa.concat_arrays(texts))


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

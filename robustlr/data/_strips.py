"""Puts a table that is stored column by column back into blocks of rows, without holding it."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from robustlr.data._cells import BLOCK_CELLS, LONGEST_LINE, Block, Spool, too_long

# What one block of each strip should have together.
_HELD_CELLS = 2**18
_HELD_BYTES = 2**24


class Strips:
    """Groups of neighbouring columns, all with the same rows, that wait in a temporary file."""

    def __init__(self, path: Path, most_columns: int) -> None:
        self._path, self._columns, self._spool = path, max(most_columns, 1), Spool()
        self._strips: list[range] = []

    def add(self, blocks: Iterable[Block]) -> None:
        first = len(self._spool)
        for block in blocks:
            fitting = _HELD_BYTES * block.kinds.size // max(block.text.nbytes, 1)
            step = max(min(max(_HELD_CELLS // self._columns, 16), fitting // self._columns), 1)
            for start in range(0, len(block.lines), step):
                self._spool.add(block.rows(start, start + step))
        self._strips.append(range(first, len(self._spool)))

    def __iter__(self) -> Iterator[Block]:
        sources = [map(self._spool.block, numbers) for numbers in self._strips]
        held = [block for source in sources if (block := next(source, None))]
        while held:
            rows = min(len(block.lines) for block in held)
            if sum(block.text.nbytes for block in held) > 8 * LONGEST_LINE:
                rows = 1
            parts = [block.rows(0, rows) for block in held]
            if sum(part.text.nbytes for part in parts) > 8 * LONGEST_LINE:
                raise too_long(self._path, parts[0].lines[0])
            kinds, text = np.concatenate([part.kinds for part in parts]), pa.concat_arrays([p.text for p in parts])
            whole, step = Block(parts[0].lines, kinds, text), max(BLOCK_CELLS // len(kinds), 1)
            del parts
            for start in range(0, rows, step):
                yield whole.rows(start, start + step)
            rests = (
                block.rows(rows, None) if len(block.lines) > rows else next(source, None)
                for block, source in zip(held, sources, strict=True)
            )
            held = [block for block in rests if block]

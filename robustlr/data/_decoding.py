"""Opens a text file, gzipped or not, in its encoding."""

import codecs
import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import chardet

from robustlr.data._cells import LONGEST_LINE, check_bytes, check_shape, too_long

# What Windows saves, by region.
_CODE_PAGES = [*(f"cp{number}" for number in range(1250, 1258)), "cp874", "cp932", "gb18030", "cp949", "cp950"]
_LEAST_CONFIDENCE = 0.08  # A few accented words score less, whichever of the Latin code pages they are in.
_MARKS: dict[str, bytes | tuple[bytes, ...]] = {
    "utf-8": codecs.BOM_UTF8,
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_PIECE = 2**18


class Decoding(NamedTuple):
    """How to find a file's encoding, if it has no byte order mark.

    Attributes:
        given: The user's word.
        likely: That of the file's siblings, for one that is not UTF-8.
        private: Whether guessing is forbidden, as one private row would then decide how the others are read.
    """

    given: str | None = None
    likely: str | None = None
    private: bool = False


class TextFile(NamedTuple):
    """A file that is known to decode, and to be within the limits."""

    path: Path
    encoding: str
    lines: int

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[str]]:
        codec = "utf-8-sig" if self.encoding == "utf-8" else self.encoding
        with unzipped(self.path) as file, io.TextIOWrapper(file, codec, newline="") as text:
            yield text


@contextlib.contextmanager
def unzipped(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as stored:
            zipped = stored.read(2) == b"\x1f\x8b"
            stored.seek(0)
            with gzip.open(stored) if zipped else stored as file:
                yield file
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"Cannot read {str(path)!r}: {error}. Copy it again.") from None


def text_file(path: Path, decoding: Decoding) -> TextFile:
    with unzipped(path) as file:
        head = file.read(_PIECE)
        size = len(head)
        while piece := file.read(_PIECE):
            check_bytes(path, size := size + len(piece))
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1\x15")):
        raise ValueError(f"{str(path)!r} is no text, but a workbook, an archive or Parquet. Give it its own extension.")
    stated = next((name for name, mark in _MARKS.items() if head.startswith(mark)), None)
    encoding = _codec(stated or decoding.given or ("utf-8" if decoding.private else _detected(path, decoding.likely)))
    remedy = "Save the file as UTF-8, or name its encoding with --encoding, such as cp1252 or utf-16-le."
    if b"\0" in head[:2] and encoding == "utf-8":
        raise ValueError(f"{str(path)!r} does not begin as UTF-8 text does. {remedy}")
    try:
        return _scanned(path, encoding)
    except UnicodeError:
        line = _first_bad_line(path, encoding)
        raise ValueError(f"{str(path)!r}, line {line}: the text is not {encoding.upper()}. {remedy}") from None


def _codec(encoding: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except (LookupError, TypeError):
        raise ValueError(f"--encoding must name one, such as utf-8 or cp1252; got {encoding!r}.") from None
    return codecs.lookup(encoding).name.removesuffix("-sig")


def _scanned(path: Path, encoding: str) -> TextFile:
    """JSON may have all its rows on one line, so its reader limits their length itself."""
    lines = run = 0
    has_lines = not path.name.lower().removesuffix(".gz").endswith((".json", ".jsonl", ".ndjson"))
    with unzipped(path) as file, io.TextIOWrapper(file, encoding) as text:
        while piece := text.read(_PIECE):
            first, last = piece.find("\n"), piece.rfind("\n")
            if run + (len(piece) if first < 0 else first) > LONGEST_LINE and has_lines:
                raise too_long(path, lines + 1)
            run = run + len(piece) if first < 0 else len(piece) - last - 1
            check_shape(path, (lines := lines + piece.count("\n")) - 1, 1)
    return TextFile(path, encoding, lines + (run > 0))


def _foreign_words(path: Path) -> list[bytes]:
    """Some different words that are not ASCII. None if they are mostly UTF-8, as the file is then damaged or mixed."""
    sample = bytearray()
    with unzipped(path) as file:
        while (line := file.readline(_PIECE)) and len(sample) < _PIECE:
            sample += b"" if line.isascii() else line
    text = sample.decode(errors="replace")
    if 2 * text.count("\ufffd") <= sum(not letter.isascii() for letter in text):
        return []
    # A sample that was cut off may end in half a character.
    words = re.split(rb'[\s,;"]', bytes(sample))[: -1 if line else None]
    return [word for word in dict.fromkeys(words) if not word.isascii()]


def _detected(path: Path, likely: str | None) -> str:
    if not (words := _foreign_words(path)):
        return "utf-8"
    guess = chardet.detect(b" ".join(words), include_encodings=_CODE_PAGES, prefer_superset=True)
    return guess["encoding"] if guess["encoding"] and guess["confidence"] >= _LEAST_CONFIDENCE else likely or "cp1252"


def _first_bad_line(path: Path, encoding: str) -> int:
    lines = 1
    with unzipped(path) as file, contextlib.suppress(UnicodeError):
        text = io.TextIOWrapper(file, encoding, errors="replace")
        while (piece := text.read(_PIECE)) and "\ufffd" not in piece:
            lines += piece.count("\n")
        lines += piece.partition("\ufffd")[0].count("\n")
    return lines

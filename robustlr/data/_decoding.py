"""Opens a text file, gzipped or not, in its encoding."""

import codecs
import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import charset_normalizer
from charset_normalizer.utils import identify_sig_or_bom

from robustlr.data._cells import LONGEST_LINE, check_bytes, check_shape, too_long

# What Windows and old Macs save, the commonest first. A few accents fit several of them equally well.
_USUAL = [
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("cp932", "gb18030", "cp949", "cp950", "mac_roman"),
]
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
    stated = None if head.startswith(b"+") else identify_sig_or_bom(head)[0]  # UTF-7's mark is plain text.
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


def _foreign_lines(path: Path) -> bytes:
    """Some lines that are not ASCII. None if they are mostly UTF-8, as the file is then damaged or mixed."""
    sample = bytearray()
    with unzipped(path) as file:
        while len(sample) < _PIECE and (line := file.readline(_PIECE)):
            sample += b"" if line.isascii() else line
    text = sample.decode(errors="replace")
    return b"" if 2 * text.count("\ufffd") <= sum(not letter.isascii() for letter in text) else bytes(sample)


def _detected(path: Path, likely: str | None) -> str:
    """Of the encodings that charset-normalizer finds equally good, the siblings' or else the commonest."""
    if not (sample := _foreign_lines(path)):
        return "utf-8"
    matches = list(charset_normalizer.from_bytes(sample, cp_isolation=_USUAL, enable_fallback=False))
    best = [name for m in matches if m.chaos <= matches[0].chaos + 0.02 for name in m.could_be_from_charset]
    return min(best, key=lambda name: (_codec(name) != likely, name != "cp1252"), default="utf-8")


def _first_bad_line(path: Path, encoding: str) -> int:
    lines = 1
    with unzipped(path) as file, contextlib.suppress(UnicodeError):
        text = io.TextIOWrapper(file, encoding, errors="replace")
        while (piece := text.read(_PIECE)) and "\ufffd" not in piece:
            lines += piece.count("\n")
        lines += piece.partition("\ufffd")[0].count("\n")
    return lines

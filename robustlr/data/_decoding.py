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

from robustlr.data._cells import LONGEST_LINE, check_bytes, check_shape, too_long

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
# What Windows and old Macs save, the commonest first. A few accents fit several of them equally well.
_USUAL = [
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("cp932", "gb18030", "cp949", "cp950", "mac_roman", "utf_16_le", "utf_16_be"),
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
    given = None if decoding.given is None else _codec(decoding.given)
    stated = next((name for mark, name in _MARKS.items() if head.startswith(mark)), given)
    try:
        # ASCII in UTF-16 is valid UTF-8 too.
        encoding = stated or (_guess(head) if b"\0" in head[:2] and not decoding.private else None) or "utf-8"
        return _scanned(path, encoding)
    except UnicodeError:
        sample = b"" if stated or decoding.private else _foreign_lines(path)
    for candidate in (decoding.likely, _guess(sample)) if sample else ():
        with contextlib.suppress(UnicodeError):
            if candidate:
                return _scanned(path, candidate)
    raise ValueError(
        f"{str(path)!r}, line {_first_bad_line(path, encoding)}: the text is not {encoding.upper()}. Save the file as "
        "UTF-8, or name its encoding with --encoding, such as cp1252."
    )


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


def _guess(sample: bytes) -> str | None:
    matches = charset_normalizer.from_bytes(sample, cp_isolation=_USUAL, enable_fallback=False)
    if (best := matches.best()) is None:
        return None
    as_good = [match for match in matches if match.chaos <= best.chaos + 0.02]
    return "cp1252" if any("cp1252" in match.could_be_from_charset for match in as_good) else best.encoding


def _first_bad_line(path: Path, encoding: str) -> int:
    lines = 1
    with unzipped(path) as file, contextlib.suppress(UnicodeError):
        text = io.TextIOWrapper(file, encoding, errors="replace")
        while (piece := text.read(_PIECE)) and "\ufffd" not in piece:
            lines += piece.count("\n")
        lines += piece.partition("\ufffd")[0].count("\n")
    return lines

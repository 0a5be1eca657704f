"""Open a file as text, whatever it was saved as: gzip, a BOM, UTF-16, Windows-1252, any line ending."""

import codecs
import gzip
import io
import logging
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import IO, cast

from alambique.data.finding import DataFile
from alambique.errors import RowError

MAX_ROW_CHARS = 32 << 20
SNIFF_BYTES = 1 << 20
SNIFF_BLOCKS = 64
BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
UNDECODED = re.compile("[\ud800-\udfff]")
# Mac Roman and the DOS code pages keep their accented letters where Windows-1252 has symbols.
SYMBOL_IN_WORD = re.compile(rb"[A-Za-z][\x80-\x84\x86-\x90\x98\x99\x9b\xa1-\xa9\xc6][a-z]")

log = logging.getLogger(__name__)


def row_error(file: DataFile, place: str, problem: str) -> RowError:
    return RowError(f"{file}{', ' if place else ''}{place}: {problem}", str(file.path))


def is_gzipped(file: DataFile) -> bool:
    with file.path.open("rb") as stream:
        return stream.read(2) == b"\x1f\x8b"


def open_bytes(file: DataFile) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(file.path)) if is_gzipped(file) else file.path.open("rb")


def encoding_of(file: DataFile) -> str:
    status = file.path.stat()
    return _sniff(file, status.st_mtime_ns, status.st_size)


@lru_cache(maxsize=1 << 16)
def _sniff(file: DataFile, _changed: int, _size: int) -> str:
    with open_bytes(file) as stream:
        block = stream.read(SNIFF_BYTES)
        for bom, name in BOMS:
            if block.startswith(bom):
                return name
        even, odd = block[0:4096:2].count(0), block[1:4096:2].count(0)
        if max(even, odd) > len(block[:4096]) / 4 > 8 * min(even, odd):
            return "utf-16-be" if even > odd else "utf-16-le"
        if b"\0" in block[:4096]:
            raise row_error(file, "", "holds binary data, not text. Export it as UTF-8 text.")
        for _ in range(SNIFF_BLOCKS):
            if not (block and block.isascii()):
                break
            block = stream.read(SNIFF_BYTES)
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(block, final=len(block) < SNIFF_BYTES)
    invalid = len(UNDECODED.findall(text))
    valid = len(text) - len(text.encode("ascii", "ignore")) - invalid
    # Windows-1252 is valid UTF-8 here and there by chance (É”), but almost never spells a small accented letter.
    if invalid <= 3 * valid or invalid <= 100 * len(re.findall("[à-úü\u2010-\u2026]", text)):
        return "utf-8"  # if it is damaged or mixed, reading names the line
    if len(SYMBOL_IN_WORD.findall(block)) > invalid / 10 or invalid > max(len(block) / 3, 32):
        raise row_error(file, "", "its encoding is not UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    log.info("%s is not UTF-8; reading it as Windows-1252.", file)
    return "cp1252"


def read_lines(file: DataFile, cut_at: int | None = None) -> Iterator[str]:
    """Lines that end in \\n. One longer than `cut_at` comes in parts; without it, one past the limit is refused."""
    encoding = encoding_of(file)
    with io.TextIOWrapper(open_bytes(file), encoding, errors="surrogateescape") as stream:
        number = 1
        while line := stream.readline(cut_at or MAX_ROW_CHARS + 1):
            if problem := line_problem(line, encoding):
                raise row_error(file, f"line {number}", problem)
            yield line.lstrip("\ufeff")  # files that were joined carry a BOM in the middle
            number += line.endswith("\n")


def line_problem(line: str, encoding: str) -> str | None:
    if len(line) > MAX_ROW_CHARS:
        return "longer than 32 Mi characters, the limit for a row. Split it."
    if not is_unicode(line):
        return f"bytes that are not {encoding.removesuffix('-sig')}, unlike the rest. Save the whole file as UTF-8."
    if "\0" in line:
        return "holds NUL bytes, so it is damaged or not text. Mend or remove the line."
    return None


def is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True

"""Open a data file as lines of text, however it was compressed or encoded."""

import gzip
import io
import logging
import math
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from typing import IO, cast

from charset_normalizer import from_bytes

from alambique.data.files.data_file import DataFile, is_unicode, row_error

MAX_ROW_CHARS = 32 << 20
SAMPLE_BYTES = 1 << 20
SKIPPED_BLOCKS = 64
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
MAX_CHAOS = 1.0
# Windows-1252 decodes nearly any bytes. This is how it garbles the letters of UTF-8, Mac Roman and DOS.
GARBLED = re.compile("[Ãï][\xa1-\xbf]|â€|[A-Za-z][‚ƒ„†‡ˆ‰‹ŒŽ˜›¡¢£¤Æ][a-z]")

log = logging.getLogger(__name__)


def is_gzipped(file: DataFile) -> bool:
    with file.path.open("rb") as stream:
        return stream.read(2) == b"\x1f\x8b"


def open_bytes(file: DataFile) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(file.path)) if is_gzipped(file) else file.path.open("rb")


def encoding_of(file: DataFile) -> str:
    status = file.path.stat()
    return _detect(file, status.st_mtime_ns, status.st_size)


@lru_cache(maxsize=1 << 16)
def _detect(file: DataFile, _changed: int, _size: int) -> str:
    sample, lines_above = _sample(file)
    # Nearly any short text decodes as UTF-16 without a BOM, so that is a candidate only where a NUL byte allows it.
    nul = sample.find(0, 0, 4096)
    candidates = ENCODINGS if nul < 0 else [*ENCODINGS, "utf_16_le" if nul % 2 else "utf_16_be"]
    # The library scores how much a decoding looks like prose. A BOM or valid UTF-8 counts for more than that score,
    # which is poor for symbols and for short or technical Portuguese, such as "AÇÃO".
    matches = from_bytes(sample, threshold=math.inf, cp_isolation=candidates, preemptive_behaviour=False)
    certain = (match for match in matches if match.bom or (match.encoding == "utf_8" and nul < 0))
    best = next(chain(certain, (match for match in matches if match.chaos < MAX_CHAOS)), None)
    if best is None or (best.encoding == "cp1252" and _is_garbled(str(best))):
        if nul >= 0:
            raise row_error(file, "", "holds binary data or is cut short. Export it as UTF-8 text.")
        line = lines_above + 1 + sample.decode("utf-8", "replace").partition("\ufffd")[0].count("\n")
        problem = "bytes that are not utf-8, in a file whose encoding is not UTF-16 or Windows-1252 either."
        raise row_error(file, f"line {line}", f"{problem} Save the whole file as UTF-8.")
    if best.encoding == "cp1252":
        log.info("%s is not UTF-8; reading it as Windows-1252.", file)
    return best.encoding.replace("_", "-")


def _is_garbled(text: str) -> bool:
    """Say whether text that was read as Windows-1252 must be refused. The library accepts it, and we would learn it."""
    return 10 * len(GARBLED.findall(text)) > len(text) - len(text.encode("ascii", "ignore"))


def _sample(file: DataFile) -> tuple[bytes, int]:
    """Return the first block that is not plain ASCII, in whole characters, and the number of lines above it."""
    with open_bytes(file) as stream:
        block, lines = stream.read(SAMPLE_BYTES), 0
        for _ in range(SKIPPED_BLOCKS):
            if not (block.isascii() and b"\0" not in block and (following := stream.read(SAMPLE_BYTES))):
                break
            block, lines = following, lines + block.count(b"\n")
        if len(block) == SAMPLE_BYTES:
            # A byte of ASCII or of NUL ends a character in any of the encodings, at a multiple of four.
            ends = (end for end in range(len(block), 0, -4) if block[end - 2 : end].isascii())
            block = block[: next(ends, len(block))]
    return block, lines


def read_lines(file: DataFile, cut_at: int | None = None) -> Iterator[str]:
    """Yield a file's lines. One longer than `cut_at` comes in parts, and without that one too long is refused."""
    encoding = encoding_of(file)
    with io.TextIOWrapper(open_bytes(file), encoding, errors="surrogateescape") as stream:
        number = 1
        while line := stream.readline(cut_at or MAX_ROW_CHARS + 1):
            if problem := line_problem(line, encoding):
                raise row_error(file, f"line {number}", problem)
            yield line.lstrip("\ufeff")  # Files that were joined carry a BOM in the middle too.
            number += line.endswith("\n")


def line_problem(line: str, encoding: str) -> str | None:
    if len(line) > MAX_ROW_CHARS:
        return "longer than 32 Mi characters, the limit for a row. Split it."
    if not is_unicode(line):
        return f"bytes that are not {encoding}, unlike the rest. Save the whole file as UTF-8."
    if "\0" in line:
        return "holds NUL bytes, so it is damaged or not text. Fix or remove the line."
    return None

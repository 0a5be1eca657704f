"""Name a part of a large file, so that its parts can be read in any order."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from alambique.data.files.data_file import DataFile, row_error
from alambique.errors import RowError

Rows = Iterator[tuple[int, Any]]  # Each has its line, or if that is negative its row.


@dataclass(frozen=True)
class Piece:
    """Names a part of a file: the JSONL lines that start within the bytes of `span`, or those Parquet row groups."""

    file: DataFile
    size: float  # This estimates its bytes of text.
    span: range | None = None


def error_at(piece: Piece, number: int, problem: str) -> RowError:
    """Return the error for a line, counted from 1 in the piece, or if negative for a row of another kind of file."""
    if number > 0 and piece.span and piece.span.start:
        number += 1
        with piece.file.path.open("rb") as stream:
            while left := piece.span.start - 1 - stream.tell():
                number += stream.read(min(left, 1 << 24)).count(b"\n")
    return row_error(piece.file, place_of(number), problem)


def place_of(number: int) -> str:
    return f"line {number}" if number > 0 else f"row {-number}"

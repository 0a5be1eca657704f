"""Stream documents out of a file. Large files come in pieces that can be read in any order."""

import logging
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from alambique.config.filters import Filter
from alambique.config.values import Blank
from alambique.data.annotations.formats import annotated_lines, annotated_rows, is_annotated
from alambique.data.files import decoding
from alambique.data.files.classes import with_class_names
from alambique.data.files.data_file import DataFile, row_error
from alambique.data.files.header import Named, Usage, plain_name
from alambique.data.files.json_rows import json_lines, json_rows, lines_within
from alambique.data.files.parquet import parquet_rows, row_groups
from alambique.data.files.pieces import Piece, Rows, error_at, place_of
from alambique.data.files.tables import Implied, IsHeader, table_rows
from alambique.data.files.workbooks import sheet_rows
from alambique.data.rows.columns import is_header, shape_of
from alambique.data.rows.documents import Document, Unwanted, marker_in, to_document
from alambique.data.rows.joining import knowing_joined, with_joined
from alambique.data.rows.prose import LINE_CHARS, cut_documents
from alambique.formatting import first_few

SPLIT_BYTES = 32 << 20
PIECE_BYTES = 256 << 10
MAX_PIECES = 4096
PACKED_EXPANSION = 2.7  # A byte of gzip or Parquet holds about this many bytes of text.

RENDERED = (
    "%s holds text with the marker %s, which is read as ordinary letters and not as a token. Give each conversation "
    'as {"messages": [{"role": "user", "content": "…"}, {"role": "assistant", "content": "…"}]} without markers: '
    "the model's template and end token are added for you."
)


log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reading:
    field: str | None = None
    where: Filter | None = None
    min_chars: int = 0
    columns: Named | None = None  # A `field` wins over these.
    blank: Blank = "auto"  # For a language model, `corpora` has settled "auto".
    join_labels: bool = True


@contextmanager
def _named_failures(file: DataFile) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or f"damaged or cut short ({error})"
        raise row_error(file, "", f"{cause}. Restore the file.") from error


def text_size(file: DataFile, zipped: bool) -> float:
    """Estimate a file's bytes of text."""
    return file.size * (PACKED_EXPANSION if zipped or file.kind in ("parquet", "xlsx") else 1)


def pieces_of(file: DataFile) -> list[Piece]:
    file.fetch()
    with _named_failures(file):
        stored, zipped = file.size, decoding.is_gzipped(file)
        size = text_size(file, zipped)
        splits = stored > SPLIT_BYTES and not zipped and file.kind in ("parquet", "jsonl")
        if splits and not is_annotated(_records(file, bool)):
            if file.kind == "parquet":
                groups = row_groups(file)
                return [Piece(file, size / groups, range(group, group + 1)) for group in range(groups)]
            if file.kind == "jsonl" and decoding.encoding_of(file) in ("utf-8", "cp1252"):
                step = PIECE_BYTES
                while stored > step * MAX_PIECES:
                    step *= 2
                return [Piece(file, step, range(start, start + step)) for start in range(0, stored, step)]
        return [Piece(file, size)]


def read_file(
    file: DataFile, reading: Reading, dropped: Counter[str], usage: Usage | None = None
) -> Iterator[Document]:
    for piece in pieces_of(file):
        yield from read_piece(piece, reading, dropped, usage)


def read_piece(piece: Piece, reading: Reading, dropped: Counter[str], usage: Usage | None = None) -> Iterator[Document]:
    """Yield a piece's documents, count what is left out in `dropped`, and record the columns' roles in `usage`."""
    field, named, learn_blank = reading.field, reading.columns, reading.blank == "none"
    with _named_failures(piece.file):
        for number, row in with_joined(piece.file, _rows(piece, reading, usage), named):
            try:
                wanted = reading.where is None or passes(row, reading.where, usage)
                document = to_document(row, field, named, usage, learn_blank) if wanted else Document()
            except Unwanted:
                dropped["unwanted"] += 1
                continue
            except (ValueError, RecursionError) as error:
                raise error_at(piece, number, str(error)) from error
            if not wanted:
                dropped["filtered"] += 1
            elif not document.size:
                dropped["empty"] += 1
            elif document.kind == "text" and document.size < reading.min_chars:
                dropped["short"] += 1
            else:
                if usage and not usage.marker and (marker := marker_in(document)):
                    usage.marker = marker
                    log.warning(RENDERED, piece.file, marker)
                yield document


def read_rows(
    file: DataFile, known: IsHeader, implied: Implied | None = None, named: Named | None = None
) -> Iterator[tuple[str, Any]]:
    """Yield rows as they stand, each with its place for `row_error`. `known` recognises a usable row by its names."""
    file.fetch()
    with _named_failures(file):
        records = annotated_lines(file) or _records(file, knowing_joined(known, named), implied, named)
        for number, row in with_joined(file, annotated_rows(file, records), named):
            yield place_of(number), row


def passes(row: Any, where: Filter, usage: Usage | None = None) -> bool:
    cells = {plain_name(name): cell for name, cell in row.items()} if isinstance(row, dict) else {}
    if plain_name(where.column) not in cells:
        raise ValueError(f'no "{where.column}" column to filter on (found: {first_few(list(cells)) or "only text"}).')
    cell = cells[plain_name(where.column)]
    if usage:
        usage.roles |= {name: "where" for name in row if plain_name(name) == plain_name(where.column)}
    try:
        return where.keeps(cell)
    except ValueError:
        raise ValueError(f'"{where.column}" holds {cell!r:.40}, where the filter expects a number.') from None


def _rows(piece: Piece, reading: Reading, usage: Usage | None) -> Rows:
    file = piece.file
    if piece.span and file.kind == "parquet":
        return _with_names(parquet_rows(piece, partial(_needed_columns, reading, usage)), file)
    if piece.span:
        return _with_names(json_lines(piece, lines_within(piece)), file)
    if not (records := annotated_lines(file)) and file.kind in ("txt", "md"):
        return ((1, text) for text in cut_documents(decoding.read_lines(file, LINE_CHARS)))
    known = knowing_joined(lambda names: is_header(names, reading.columns, reading.field), reading.columns)
    if reading.field and not records:  # The user wants one column as it stands.
        return _records(file, known, None, reading.columns)
    return annotated_rows(file, records or _records(file, known, None, reading.columns))


def _records(file: DataFile, known: IsHeader, implied: Implied | None = None, named: Named | None = None) -> Rows:
    """Return a whole file's lines or rows."""
    if file.kind in ("txt", "md"):
        return ((number, line) for number, line in enumerate(decoding.read_lines(file), 1) if line.strip())
    rows: Rows
    if file.kind in ("csv", "tsv"):
        rows = table_rows(file, known, implied, named)
    elif file.kind == "xlsx":
        rows = ((-number, row) for number, row in sheet_rows(file, known, implied))
    else:
        rows = parquet_rows(Piece(file, 0)) if file.kind == "parquet" else json_rows(Piece(file, 0), known)
    return _with_names(rows, file)


def _with_names(rows: Rows, file: DataFile) -> Rows:
    return ((number, with_class_names(row, file.classes)) for number, row in rows) if file.classes else rows


def _needed_columns(reading: Reading, usage: Usage | None, names: list[str]) -> list[str]:
    """Return the columns to read of a large Parquet file. A web crawl's others would take a while."""
    if usage:
        usage.see(names)
    if is_header(names, reading.columns, reading.field):
        shape = shape_of(dict.fromkeys(names), reading.columns, reading.field)
        filtered = plain_name(reading.where.column) if reading.where else None
        if shape.kind == "text":
            return [name for name in names if name in shape.columns.values() or plain_name(name) == filtered]
    return names

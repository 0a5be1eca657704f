"""Stream documents out of a file. Large files come in pieces that can be read in any order."""

import json
import logging
import shutil
import tempfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

from alambique.config.filters import Filter
from alambique.config.schema import Blank
from alambique.data.files import decoding
from alambique.data.files.finding import DataFile, row_error
from alambique.data.files.header import Named, Usage, plain_name
from alambique.data.files.tables import Implied, IsHeader, table_rows
from alambique.data.files.workbooks import sheet_rows
from alambique.data.rows.columns import is_header, shape_of
from alambique.data.rows.documents import Document, Unwanted, marker_in, to_document
from alambique.data.rows.joining import knowing_joined, with_joined
from alambique.data.rows.prose import LINE_CHARS, cut_documents
from alambique.errors import RowError
from alambique.formatting import first_few

SPLIT_BYTES = 32 << 20
PIECE_BYTES = 256 << 10
MAX_PIECES = 4096
MAX_JSON_CHARS = 256 << 20
PACKED_EXPANSION = 2.7  # A byte of gzip or Parquet holds about this many bytes of text.
SERVE_LOG_START = '{"alambique": '  # Each line of `serve --log` starts so, and a kill may cut one short.
DECODER = json.JSONDecoder(strict=False)

RENDERED = (
    "%s holds text with the marker %s, which is read as ordinary letters and not as a token. Give each conversation "
    'as {"messages": [{"role": "user", "content": "…"}, {"role": "assistant", "content": "…"}]} without markers: '
    "the model's template and end token are added for you."
)

Rows = Iterator[tuple[int, Any]]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reading:
    field: str | None = None
    where: Filter | None = None
    min_chars: int = 0
    columns: Named | None = None  # A `field` wins over these.
    blank: Blank = "auto"  # For a language model, `corpora` has settled "auto".
    join_labels: bool = True


@dataclass(frozen=True)
class Piece:
    """Names a part of a file: the JSONL lines that start within the bytes of `span`, or those Parquet row groups."""

    file: DataFile
    size: float  # This estimates its bytes of text.
    span: range | None = None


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
        if stored > SPLIT_BYTES and not zipped:
            if file.kind == "parquet":
                with _parquet(file) as table:
                    groups = table.num_row_groups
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
                raise _error_at(piece, number, str(error)) from error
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
    piece = Piece(file, 0)
    file.fetch()
    known = knowing_joined(known, named)
    with _named_failures(file):
        if file.kind in ("txt", "md"):
            rows: Rows = ((number, line) for number, line in enumerate(decoding.read_lines(file), 1) if line.strip())
        elif file.kind in ("csv", "tsv"):
            rows = table_rows(file, known, implied, named)
        elif file.kind == "xlsx":
            rows = ((-number, row) for number, row in sheet_rows(file, known, implied))
        else:
            rows = _whole_parquet_rows(file) if file.kind == "parquet" else _json_rows(piece, known)
        for number, row in with_joined(file, rows, named):
            yield f"line {number}" if number > 0 else f"row {-number}", row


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


def _error_at(piece: Piece, number: int, problem: str) -> RowError:
    """Return the error for a line, counted from 1 in the piece, or if negative for a row of another kind of file."""
    if number > 0 and piece.span and piece.span.start:
        number += 1
        with piece.file.path.open("rb") as stream:
            while left := piece.span.start - 1 - stream.tell():
                number += stream.read(min(left, 1 << 24)).count(b"\n")
    return row_error(piece.file, f"line {number}" if number > 0 else f"row {-number}", problem)


def _rows(piece: Piece, reading: Reading, usage: Usage | None) -> Rows:
    file = piece.file
    known = knowing_joined(lambda names: is_header(names, reading.columns, reading.field), reading.columns)
    if file.kind in ("txt", "md"):
        return ((1, text) for text in cut_documents(decoding.read_lines(file, LINE_CHARS)))
    if file.kind in ("csv", "tsv"):
        return table_rows(file, known, None, reading.columns)
    if file.kind == "xlsx":
        return ((-number, row) for number, row in sheet_rows(file, known, None))
    if file.kind == "parquet":
        return _parquet_rows(piece, reading, usage)
    return _json_lines(piece, _lines_within(piece)) if piece.span else _json_rows(piece, known)


def _lines_within(piece: Piece) -> Iterator[str]:
    assert piece.span
    encoding, limit = decoding.encoding_of(piece.file), 4 * decoding.MAX_ROW_CHARS + 1
    with piece.file.path.open("rb") as stream:
        position, number = max(piece.span.start - 1, 0), 0
        if piece.span.start:
            stream.seek(position)
            position += len(stream.readline(len(piece.span) + 1))  # That line belongs to an earlier piece.
        while position < piece.span.stop and (raw := stream.readline(limit)):
            position, number = position + len(raw), number + 1
            line = raw.decode(encoding, "surrogateescape").lstrip("\ufeff")
            if problem := decoding.line_problem(line, encoding):
                raise _error_at(piece, number, problem)
            yield line


def _json_lines(piece: Piece, lines: Iterator[str]) -> Rows:
    for number, line in enumerate(lines, 1):
        if line and not line.isspace():
            try:
                yield number, DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                if not SERVE_LOG_START.startswith(line.rstrip()[: len(SERVE_LOG_START)]):
                    raise _error_at(piece, number, _json_problem(error)) from error
                log.warning("%s: left out a call that `serve` was stopped in the middle of writing.", piece.file)


def _json_problem(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "nested hundreds of levels deep, past the limit. Flatten the row."
    cause = (
        f"{error.msg.removesuffix(' at')}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
    )
    return f"not valid JSON ({cause}). Fix or remove it."


def _json_rows(piece: Piece, known: IsHeader) -> Rows:
    """Yield the rows of a JSON or JSONL file. People mix the two up, so the content decides."""
    lines = decoding.read_lines(piece.file, MAX_JSON_CHARS + 1 if piece.file.kind == "json" else None)
    head: list[str] = []
    for line in lines:
        head.append(line)
        if line.strip():
            break
    first = "".join(head).strip()
    if piece.file.kind == "jsonl" and not (first.startswith("[") or first == "{"):
        yield from _json_lines(piece, chain(head, lines))
        return
    size = len(first)
    for line in lines:
        if (size := size + len(line)) > MAX_JSON_CHARS:
            break
        head.append(line)
    if size > MAX_JSON_CHARS:
        raise row_error(piece.file, "", "over 256 Mi characters, the limit for .json. Save it as .jsonl, a row a line.")
    text, position, values = "".join(head).rstrip(), 0, []
    try:
        while position < len(text):
            while text[position].isspace():
                position += 1
            value, position = DECODER.raw_decode(text, position)
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise _error_at(piece, getattr(error, "lineno", 1), _json_problem(error)) from error
    rows = values[0] if len(values) == 1 else values
    if isinstance(rows, dict) and not known(list(rows)):  # A list may be wrapped, as in {"data": [...]}.
        lists = [value for value in rows.values() if isinstance(value, list)]
        rows = lists[0] if len(lists) == 1 else rows
    for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
        yield -number, row


@contextmanager
def _parquet(file: DataFile) -> Iterator[Any]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    with ExitStack() as stack:
        stream = stack.enter_context(decoding.open_bytes(file))
        if decoding.is_gzipped(file):  # Parquet is read from its end.
            plain = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, plain)
            stream = plain
        try:
            yield ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        except pyarrow.ArrowException as error:
            raise row_error(file, "", f"not readable as Parquet ({error}). Restore the file.") from error


def _whole_parquet_rows(file: DataFile) -> Rows:
    with _parquet(file) as table:
        rows = chain.from_iterable(batch.to_pylist() for batch in table.iter_batches(256, use_threads=False))
        for number, row in enumerate(rows, 1):
            yield -number, _without_nulls(row)


def _parquet_rows(piece: Piece, reading: Reading, usage: Usage | None) -> Rows:
    with _parquet(piece.file) as table:
        columns = names = table.schema_arrow.names
        if usage:
            usage.see(names)
        if is_header(names, reading.columns, reading.field):
            shape = shape_of(dict.fromkeys(names), reading.columns, reading.field)
            filtered = plain_name(reading.where.column) if reading.where else None
            used = {*shape.columns.values(), *shape.contexts}
            if shape.kind == "text":  # A web crawl's other columns would take a while to read.
                columns = [name for name in names if name in used or plain_name(name) == filtered]
        groups = piece.span or range(table.num_row_groups)
        number = sum(table.metadata.row_group(group).num_rows for group in range(groups.start))
        for batch in table.iter_batches(256, list(groups), columns, use_threads=False):
            for row in batch.to_pylist():
                number += 1
                yield -number, _without_nulls(row)


def _without_nulls(row: dict[str, Any]) -> dict[str, Any]:
    """Drop the keys that Parquet adds to an object, with null, because another row's object has them."""

    def inner(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: inner(each) for key, each in value.items() if each is not None or key == "content"}
        return [inner(each) for each in value] if isinstance(value, list) else value

    # In an answer that is an object, a null may be meant.
    return {name: inner(cell) if isinstance(cell, list) else cell for name, cell in row.items()}

"""Read the rows of JSON and JSONL files."""

import json
import logging
from collections.abc import Iterator
from itertools import chain

from alambique.data.files import decoding
from alambique.data.files.data_file import row_error
from alambique.data.files.pieces import Piece, Rows, error_at
from alambique.data.files.tables import IsHeader

MAX_JSON_CHARS = 256 << 20
SERVE_LOG_START = '{"alambique": '  # Each line of `serve --log` starts so, and a kill may cut one short.
DECODER = json.JSONDecoder(strict=False)

log = logging.getLogger(__name__)


def lines_within(piece: Piece) -> Iterator[str]:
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
                raise error_at(piece, number, problem)
            yield line


def json_lines(piece: Piece, lines: Iterator[str]) -> Rows:
    for number, line in enumerate(lines, 1):
        if line and not line.isspace():
            try:
                yield number, DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                if not SERVE_LOG_START.startswith(line.rstrip()[: len(SERVE_LOG_START)]):
                    raise error_at(piece, number, _json_problem(error)) from error
                log.warning("%s: left out a call that `serve` was stopped in the middle of writing.", piece.file)


def _json_problem(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "nested hundreds of levels deep, past the limit. Flatten the row."
    cause = (
        f"{error.msg.removesuffix(' at')}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
    )
    return f"not valid JSON ({cause}). Fix or remove it."


def json_rows(piece: Piece, known: IsHeader) -> Rows:
    """Yield the rows of a JSON or JSONL file. People mix the two up, so the content decides."""
    lines = decoding.read_lines(piece.file, MAX_JSON_CHARS + 1 if piece.file.kind == "json" else None)
    head: list[str] = []
    for line in lines:
        head.append(line)
        if line.strip():
            break
    first = "".join(head).strip()
    if piece.file.kind == "jsonl" and not (first.startswith("[") or first == "{"):
        yield from json_lines(piece, chain(head, lines))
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
        raise error_at(piece, getattr(error, "lineno", 1), _json_problem(error)) from error
    rows = values[0] if len(values) == 1 else values
    if isinstance(rows, dict) and not known(list(rows)):  # A list may be wrapped, as in {"data": [...]}.
        lists = [value for value in rows.values() if isinstance(value, list)]
        rows = lists[0] if len(lists) == 1 else rows
    for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
        yield -number, row

"""Read a sheet of an Excel workbook as the table that saving it as CSV would give."""

import logging
import re
import shlex
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from datetime import datetime, time, timedelta
from itertools import chain, islice
from typing import Any

from xlfmt import format_value

from alambique.data.files.data_file import DataFile, row_error
from alambique.data.files.header import plain_name
from alambique.data.files.tables import (
    HEAD_LINES,
    Implied,
    IsHeader,
    Numbered,
    find_header,
    guess_header,
    named_cells,
)
from alambique.formatting import first_few

MAX_UNPACKED_BYTES = 1 << 30
NOTE_LINES = 10  # A sheet of no more lines, of one cell each, may be a cover or a note.
# openpyxl lets through whatever its zip and XML parsers raise. The XML parser's error is a SyntaxError.
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, SyntaxError, TypeError, ValueError, AttributeError)
MERGED = re.compile(rb"<(?:\w+:)?mergeCell [^>]*?ref=[\"']([A-Z]+\d+:[A-Z]+\d+)")
# These dates are written as ISO. Excel's short dates, and the names of months and days, depend on who opens the file.
ISO_DATES = re.compile(r"^yyyy-mm-dd h|^mm-dd-yy$|^m/d/yy h:mm$|mmm|ddd|\[\$-(?:F[48]00|x-sys)", re.IGNORECASE)
LITERAL_SLASH = re.compile(r'\\/|"/"')

log = logging.getLogger(__name__)


@contextmanager
def _opened(file: DataFile, computed: bool = False) -> Iterator[Any]:
    from openpyxl import load_workbook

    try:
        with file.path.open("rb") as stream:
            if sum(entry.file_size for entry in zipfile.ZipFile(stream).infolist()) > MAX_UNPACKED_BYTES:
                raise row_error(file, "", "over 1 GiB unpacked, the limit for a workbook. Save the sheet as CSV.")
            with warnings.catch_warnings(action="ignore"):  # They are about styles and other things that we skip.
                workbook = load_workbook(stream, read_only=True, data_only=computed, keep_links=False)
            with closing(workbook):
                yield workbook
    except (*DAMAGE, OSError) as error:
        problem = f"not readable as an Excel workbook ({error!s:.80}). Save it as .xlsx with no password, or as CSV."
        raise row_error(file, "", problem) from error


def _cells(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # Some programs state a size that leaves rows out.
    rows = sheet.iter_rows()
    while True:
        with warnings.catch_warnings(action="ignore"):  # A drop-down list of labels gives one.
            batch = list(islice(rows, 64))
        if not batch:
            return
        yield from batch


def stored_cells(file: DataFile) -> Iterator[Any]:
    """Yield each row's cells with their types. A formula gives its stored result."""
    with _opened(file, computed=True) as workbook:
        yield from _cells(workbook[file.sheet])


def _first_rows(sheet: Any) -> list[list[Any]]:
    """Return the values of the first rows that have any."""
    rows = ([cell.value for cell in row if cell.value is not None] for row in _cells(sheet))
    return list(islice(filter(None, rows), NOTE_LINES + 1))


def _is_note(rows: list[list[Any]]) -> bool:
    return len(rows) == sum(map(len, rows)) <= NOTE_LINES


def with_sheet(file: DataFile) -> DataFile:
    """Return the file with the exact name of its sheet, by default the first visible one that holds anything."""
    with _opened(replace(file, sheet=None)) as workbook:
        names = [sheet.title for sheet in workbook.worksheets]
        heads = {sheet.title: _first_rows(sheet) for sheet in workbook.worksheets if sheet.sheet_state == "visible"}
    filled = [name for name in heads if heads[name]]
    if file.sheet:
        alike = [name for name in names if plain_name(name) == plain_name(file.sheet)]
        if not alike:
            problem = f"no sheet {file.sheet!r:.60} (found: {first_few(names, 20)}). Check what follows the #."
            raise row_error(replace(file, sheet=None), "", problem)
        return replace(file, sheet=file.sheet if file.sheet in names else alike[0])
    if (tables := [name for name in filled if not _is_note(heads[name])]) and tables[0] != filled[0]:
        advice = f"Name the one to read, as in {shlex.quote(f'{file}#{tables[0]}')}."
        raise row_error(file, "", f"its first sheet, {filled[0]}, looks like a cover. {advice}")
    if len(filled) > 1:
        other = shlex.quote(f"{file}#{filled[1]}")
        shown = file, filled[0], first_few(filled[1:], 20), other
        log.warning("%s: reading only the sheet %s, and not %s. To choose another, give %s.", *shown)
    return replace(file, sheet=next(chain(filled, names), None))


def sheet_rows(file: DataFile, is_header: IsHeader, implied: Implied | None) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield (row number, row) for each row below the header. `is_header` recognises a header by its names."""
    rows = (row for row in _texts(file) if any(cell.strip() for cell in row[1]))
    head = list(islice(rows, HEAD_LINES))
    trimmed = [(number, [cell.strip() for cell in cells]) for number, cells in head]
    if not head:
        return
    found = find_header(trimmed, is_header)
    if not found and implied and (names := implied(trimmed[0][1])):
        found = 0, names
    above, header = found or guess_header(trimmed) or trimmed[0]
    # As in CSV, only the spaces between a prompt and its completion are meant.
    joined = {"prompt", "completion"} <= set(map(plain_name, header))
    kept = [joined and plain_name(name) in ("prompt", "completion") for name in header]
    for number, cells in chain(head, rows):
        cells = [cell if keep else cell.strip() for cell, keep in zip(cells, kept, strict=False)]
        if number > above and (row := named_cells(header, cells)):
            yield number, row


def _texts(file: DataFile) -> Iterator[Numbered]:
    """Yield each row's cells as text. A formula gives the value that the spreadsheet program last stored for it."""
    with ExitStack() as stack:
        sheet, results = stack.enter_context(_opened(file))[file.sheet], None
        merges, carried = _merged_downwards(sheet), dict[int, tuple[int, str]]()
        for number, row in enumerate(_cells(sheet), 1):
            if formulas := [index for index, cell in enumerate(row) if cell.data_type == "f"]:
                results = results or enumerate(_cells(stack.enter_context(_opened(file, True))[file.sheet]), 1)
                computed = next(cells for place, cells in results if place == number)
                for index in formulas:
                    if computed[index].value is None and computed[index].data_type == "n":
                        problem = "holds a formula with no stored result. Open the file in a spreadsheet and save it."
                        raise row_error(file, f"cell {row[index].coordinate}", problem)
                row = computed
            texts = [_shown(cell) for cell in row]
            carried = {column: merge for column, merge in carried.items() if merge[0] >= number}
            if any(texts):  # A row that lies wholly within merged cells is a part of the row above it.
                for column, (_, text) in carried.items():
                    texts += [""] * (column + 1 - len(texts))
                    texts[column] = text
            carried |= {column: (last, texts[column]) for column, last in merges.get(number, ()) if column < len(texts)}
            yield number, texts


def _merged_downwards(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """Return the column and the last row of each merged cell, by its first row.

    openpyxl reads these only by loading every cell, and they stand at the end of the sheet's XML.
    """
    from openpyxl.utils import range_boundaries

    ranges, block = set[bytes](), b""
    with sheet._get_source() as stream:
        while more := stream.read(1 << 20):
            block = block[-200:] + more
            ranges.update(MERGED.findall(block) if b"mergeCell" in block else ())
    merges: dict[int, list[tuple[int, int]]] = {}
    for left, top, _, bottom in (range_boundaries(each.decode()) for each in ranges):
        merges.setdefault(top, []).append((left - 1, bottom))
    return merges


def _shown(cell: Any) -> str:
    """Return what a cell shows under its number format, such as a postcode's leading zero."""
    value = cell.value
    if value is None or isinstance(value, str | bool) or (code := cell.number_format) in (None, "General", "@"):
        return _text(value)
    if ISO_DATES.search(code):
        return _text(value)
    value = value / timedelta(days=1) if isinstance(value, timedelta) else value
    # The library takes even an escaped slash, as in a CNPJ's format, for the bar of a fraction.
    return format_value(value, LITERAL_SLASH.sub('"\u2044"', code)).replace("\u2044", "/").strip()


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value.replace("_x000D_", "\r").replace("\r\n", "\n")  # Excel escapes a carriage return so.
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"  # Excel keeps 15 digits.
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    return "" if value is None else str(value)

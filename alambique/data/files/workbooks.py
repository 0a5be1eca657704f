"""Read a sheet of an Excel workbook as the table that saving it as CSV would give."""

import logging
import shlex
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from datetime import datetime, time
from itertools import chain, islice
from typing import Any

from alambique.data.files.finding import DataFile, row_error
from alambique.data.files.header import plain_name
from alambique.data.files.tables import HEAD_LINES, Implied, IsHeader, Numbered, find_header, guess_header, named_cells
from alambique.formatting import first_few

MAX_UNPACKED_BYTES = 1 << 30
# openpyxl lets through whatever its zip and XML parsers raise. The XML parser's error is a SyntaxError.
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, SyntaxError, TypeError, ValueError, AttributeError)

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


def with_sheet(file: DataFile) -> DataFile:
    """Return the file with the exact name of its sheet, by default the first visible one that holds anything."""
    with _opened(replace(file, sheet=None)) as workbook:
        names = [sheet.title for sheet in workbook.worksheets]
        filled = [
            sheet.title
            for sheet in workbook.worksheets
            if sheet.sheet_state == "visible" and any(cell.value is not None for row in _cells(sheet) for cell in row)
        ]
    if file.sheet:
        alike = [name for name in names if plain_name(name) == plain_name(file.sheet)]
        if not alike:
            problem = f"no sheet {file.sheet!r:.60} (found: {first_few(names, 20)}). Check what follows the #."
            raise row_error(replace(file, sheet=None), "", problem)
        return replace(file, sheet=file.sheet if file.sheet in names else alike[0])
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
        results = None
        for number, row in enumerate(_cells(stack.enter_context(_opened(file))[file.sheet]), 1):
            if formulas := [index for index, cell in enumerate(row) if cell.data_type == "f"]:
                results = results or enumerate(_cells(stack.enter_context(_opened(file, True))[file.sheet]), 1)
                computed = next(cells for place, cells in results if place == number)
                for index in formulas:
                    if computed[index].value is None and computed[index].data_type == "n":
                        problem = "holds a formula with no stored result. Open the file in a spreadsheet and save it."
                        raise row_error(file, f"cell {row[index].coordinate}", problem)
                row = computed
            yield number, [_text(cell.value) for cell in row]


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

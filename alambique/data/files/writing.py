"""Write rows as .jsonl, .csv or .xlsx, so that a spreadsheet shows every text as it is and runs none as a formula."""

import csv
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

from alambique.data.files.data_file import DataFile
from alambique.errors import InputError
from alambique.files import atomic_file, nearest_existing

SUFFIXES = (".jsonl", ".csv", ".xlsx")
MAX_SHEET_ROWS, MAX_SHEET_COLUMNS, MAX_CELL_CHARS = 1_048_575, 16_384, 32_767  # These are Excel's limits.
EXACT_BELOW = 10**15  # Excel keeps 15 digits of a number.
WIDEST_COLUMN = 60
# Where `;` or a tab separates, a spreadsheet ignores our quotes, so a cell may also start after one, or on a new line.
FORMULA_START = re.compile(r"""(?:^|(?<=[;\t\r\n]))(?=(?:[^\S\t\r\n]|")*+[=+\-@＝＋－＠])""")
NUMBER = re.compile(r"-\d+(?:[.,]\d+)*|-")
# XML cannot hold these characters, so a workbook spells them as _xHHHH_, and escapes a text that looks like that.
NOT_IN_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


@dataclass(frozen=True)
class SheetCell:
    """A number, date or truth value of a workbook, with its format and the text that it was read as."""

    value: Any
    number_format: str
    text: str


def check_rows_file(path: Path, flag: str, own_columns: Sequence[str]) -> None:
    """Refuse a file that cannot be written, or that exists and lacks the `own_columns` of an earlier result."""
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{flag} {path}: give a name that ends in .jsonl, .csv or .xlsx.")
    if path.is_dir() or not nearest_existing(path.parent).is_dir():
        raise InputError(f"{flag} {path}: a file cannot be written there. Choose another name.")
    if path.exists() and path.stat().st_size and not _has_columns(path, own_columns):
        raise InputError(f"{path} exists and holds no predictions, so it is not overwritten. Choose another name.")


def _has_columns(path: Path, columns: Sequence[str]) -> bool:
    from alambique.data.rows.readers import read_rows

    def has_all(names: Sequence[str]) -> bool:
        return set(columns) <= {name.partition(".")[0] for name in names}

    try:
        file = DataFile(path, path.name, "Sheet" if path.suffix.lower() == ".xlsx" else None)
        _, first = next(read_rows(file, has_all), ("", None))
    except InputError:
        return False
    return isinstance(first, dict) and has_all(list(first))


def write_rows(path: Path, rows: Sequence[Mapping[str, Any]], columns: Sequence[str] = ()) -> None:
    """Write `rows` atomically, in the format of the path's ending. In a table, `columns` come first."""
    suffix = path.suffix.lower()
    names = list(dict.fromkeys([*columns, *(name for row in rows for name in row)]))
    with atomic_file(path) as scratch:
        if suffix == ".xlsx":
            _check_fits(path, rows, names)
            _write_sheet(scratch, rows, names)
            return
        # Without a BOM, Excel reads a CSV in the system's old code page. Half a surrogate pair becomes its escape.
        encoding = "utf-8-sig" if suffix == ".csv" else "utf-8"
        with scratch.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
            if suffix == ".csv":
                writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
                writer.writerow(map(_csv_cell, names))
                writer.writerows([_csv_cell(row.get(name)) for name in names] for row in rows)
            else:
                file.writelines(_json({name: _json_cell(cell) for name, cell in row.items()}) + "\n" for row in rows)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _json_cell(value: Any) -> Any:
    if isinstance(value, SheetCell):  # A number that is shown with leading zeros is a code, such as a postcode.
        is_number = isinstance(value.value, int | float) and not value.number_format.startswith("00")
        return value.value if is_number else value.text
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _csv_cell(value: Any) -> Any:
    if value is None or value != value:
        return ""
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        return value
    text = value.text if isinstance(value, SheetCell) else _text(value)
    return text if NUMBER.fullmatch(text) else FORMULA_START.sub("'", text)  # An apostrophe keeps it text.


def _text(value: Any) -> str:
    return _json(value) if isinstance(value, dict | list | tuple | bool) else str(value)


def _check_fits(path: Path, rows: Sequence[Mapping[str, Any]], names: Sequence[str]) -> None:
    if len(rows) > MAX_SHEET_ROWS or len(names) > MAX_SHEET_COLUMNS:
        raise InputError(f"{path}: a sheet cannot hold {len(rows):,} rows of {len(names):,} columns. Write .csv.")
    for number, row in enumerate(rows, 1):
        for name, value in row.items():
            if isinstance(value, str | dict | list) and len(_escaped(_text(value))) > MAX_CELL_CHARS:
                raise InputError(
                    f'{path}: "{name:.40}" of row {number:,} is over {MAX_CELL_CHARS:,} characters, '
                    "the most that Excel holds in a cell. Write .csv or .jsonl."
                )


def _escaped(text: str) -> str:
    return NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", text)


def _write_sheet(path: Path, rows: Sequence[Mapping[str, Any]], names: Sequence[str]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.utils import get_column_letter

    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet("Sheet")
    sheet.freeze_panes = "A2"
    for number, name in enumerate(names, 1):
        widest = max(len(str(_csv_cell(value))) for value in [name, *(row.get(name) for row in rows[:100])])
        sheet.column_dimensions[get_column_letter(number)].width = min(widest, WIDEST_COLUMN) + 2

    def cell_of(value: Any) -> Any:
        if isinstance(value, SheetCell):
            cell = WriteOnlyCell(sheet, value.value)
            cell.number_format = value.number_format
            return cell
        if value is None or value != value or value == "":
            return None
        if _is_native(value):
            return value
        cell = WriteOnlyCell(sheet, _escaped(_text(value)))
        cell.data_type = "s"  # openpyxl would take "=1+1" for a formula, and "#N/A" for an error.
        return cell

    sheet.append(list(map(cell_of, names)))
    for row in rows:
        sheet.append([cell_of(row.get(name)) for name in names])
    workbook.save(path)


def _is_native(value: Any) -> bool:
    """Say whether Excel has a type that holds the value without loss."""
    if isinstance(value, int | float | Decimal):
        return -EXACT_BELOW < value < EXACT_BELOW
    return isinstance(value, date | time | timedelta) and getattr(value, "tzinfo", None) is None

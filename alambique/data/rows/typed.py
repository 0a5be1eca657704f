"""Give rows that were read from a workbook their numbers, dates and truth values back, to write them out again."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from alambique.data.files.data_file import DataFile
from alambique.data.files.workbooks import stored_cells
from alambique.data.files.writing import SheetCell
from alambique.data.rows.joining import without_joined
from alambique.data.rows.source import Row


def typed_fields(rows: Sequence[Row]) -> Iterator[dict[str, Any]]:
    """Yield each row's own fields. Only a workbook's reader turns values into text, so other rows stay as they are."""
    for file, within in groupby(rows, lambda row: row.file):
        own = list(within)
        typed = _from_sheet(file, own) if file.kind == "xlsx" else (row.fields for row in own)
        yield from (without_joined(fields, own[0].named) for fields in typed)


def _from_sheet(file: DataFile, rows: list[Row]) -> Iterator[dict[str, Any]]:
    waiting = {int(row.place.removeprefix("row ")): row for row in rows}
    first, names, columns = min(waiting), rows[0].fields.keys(), dict[str, int]()
    for number, cells in enumerate(stored_cells(file), 1):
        if number < first:  # The header is the row above the first one that holds the most of its names.
            found = {name: index for index, cell in enumerate(cells) if (name := str(cell.value).strip()) in names}
            columns = max(found, columns, key=len)
        elif row := waiting.get(number):
            yield row.fields | {
                name: SheetCell(cell.value, cell.number_format, row.fields[name])
                for name, index in columns.items()
                if row.fields.get(name) and index < len(cells) and (cell := cells[index]).value is not None
                if not isinstance(cell.value, str)
            }

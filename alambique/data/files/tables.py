"""Read the rows of CSV and TSV files as spreadsheets save them: any separator, titles above the header, empty rows."""

import _csv
import importlib.util
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise
from typing import Any

from alambique.data.files.data_file import DataFile, row_error
from alambique.data.files.decoding import MAX_ROW_CHARS, read_lines
from alambique.data.files.header import Named, field_key

HEAD_LINES = 200
TITLE_ROWS = 30
FENCE = "```"  # A table that was copied from a chatbot's answer stands between two of these.
# A spreadsheet shows these, in English or Portuguese, where a formula has no value.
ERRORS = frozenset(
    ("#N/A", "#N/D", "#VALUE!", "#VALOR!", "#REF!", "#DIV/0!", "#NAME?", "#NOME?", "#NUM!", "#NÚM!", "#NULL!", "#NULO!")
)

IsHeader = Callable[[list[str]], bool]
Implied = Callable[[list[str]], list[str] | None]  # It gives the names of a table with no header, from its first row.
Numbered = tuple[int, list[str]]


def _own_csv() -> Any:
    """Return a second instance of the csv module, whose limit on a cell's size is not the whole process's."""
    assert _csv.__spec__ and _csv.__spec__.loader
    module = importlib.util.module_from_spec(_csv.__spec__)
    _csv.__spec__.loader.exec_module(module)
    module.field_size_limit(MAX_ROW_CHARS)
    return module


csv = _own_csv()


def table_rows(
    file: DataFile, is_header: IsHeader, implied: Implied | None = None, named: Named | None = None
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield (line number, row) for each row below the header. `is_header` recognises a header by its names."""
    lines = read_lines(file)
    head = list(islice(lines, HEAD_LINES))
    if not any(line.strip() for line in head):
        return
    separator, header_line, header = _layout(head, "\t,;|" if file.kind == "tsv" else ",;\t|", is_header, implied)
    body = head[header_line:]
    # Tab-separated files are often written with no quoting at all, and dialogue starts with a quote.
    bare = separator == "\t" and not _quoted_properly(body, separator)
    padded = header_line > 0 and f"{separator} " in head[header_line - 1]
    joined = [(named or {}).get(role, role) for role in ("prompt", "completion")]
    roles = {field_key(name): role for role, name in zip(("prompt", "completion"), joined, strict=True) if not padded}
    fenced = any(line.startswith(FENCE) for line in head[:header_line])
    for number, cells, record in _records(file, chain(body, lines), header_line, separator, bare, len(header)):
        if fenced and record.strip() == FENCE:
            continue
        if any(cell.strip() for cell in cells[len(header) :]):
            problem = f"{len(cells)} cells under {len(header)} headings. Put text that holds {separator!r} in quotes."
            raise row_error(file, f"line {number}", problem)
        pairs = zip(cells, header, strict=False)
        cells = [_trimmed(cell, record, separator, roles.get(field_key(name))) for cell, name in pairs]
        if row := named_cells(header, cells):
            yield number, row


def named_cells(header: list[str], cells: Sequence[str]) -> dict[str, str] | None:
    """Return a row by its column names, or None for an empty row or a repeated header."""
    cells = ["" if cell in ERRORS else cell for cell in (*cells, *[""] * len(header))][: len(header)]
    if not any(cell.strip() for cell in cells) or cells == header:
        return None
    return {name: cell for name, cell in zip(header, cells, strict=True) if name}


def find_header(rows: Sequence[Numbered], is_header: IsHeader) -> Numbered | None:
    """Return the widest of the first rows that `is_header` accepts. A title may be just "Texto"."""
    headers = [(number, cells) for number, cells in rows[:TITLE_ROWS] if any(cells) and is_header(cells)]
    if not headers:
        return None
    number, header = max(headers, key=lambda found: sum(map(bool, found[1])))
    header = header[: _width(header)]
    return number, [name + " " * header[:index].count(name) if name else "" for index, name in enumerate(header)]


def guess_header(rows: Sequence[Numbered]) -> Numbered | None:
    """Return the first row that is as wide as most rows are, for a table whose names are all unknown."""
    widths = Counter(_width(cells) for _, cells in rows if any(cells))
    usual = max(widths, key=lambda width: (widths[width], width), default=0)
    wide = [row for row in rows if _width(row[1]) >= usual and 2 * sum(map(bool, row[1])) >= usual > 0]
    return find_header(wide[:1], lambda _: True)


def _width(cells: list[str]) -> int:
    return max((index for index, cell in enumerate(cells, 1) if cell), default=0)


def _layout(head: list[str], marks: str, is_header: IsHeader, implied: Implied | None) -> tuple[str, int, list[str]]:
    """Return the separator, the header's line and its names. More columns win, and then fewer overflowing rows."""
    tables = {mark: list(_lenient(head, mark)) for mark in marks}

    def overflowing(mark: str, line: int, header: list[str]) -> int:
        return sum(_width(cells) > len(header) for number, cells in tables[mark] if number > line)

    def skipped(mark: str, line: int, header: list[str]) -> int:
        return sum(any(cells) for number, cells in tables[mark] if number < line)

    layouts = [(mark, *found) for mark in marks if (found := find_header(tables[mark], is_header))]
    if not layouts and implied:
        layouts = [(mark, 0, names) for mark in marks if (names := implied(tables[mark][0][1]))]
    if layouts:
        return max(layouts, key=lambda layout: (len(layout[2]), -overflowing(*layout)))
    layouts = [(mark, *found) for mark in marks if (found := guess_header(tables[mark]))]
    # A heading is short, so a row of sentences that the separator happens to split is not a header.
    named = [layout for layout in layouts if all(is_heading(name) for name in layout[2])] or layouts
    default = marks[0], len(head), ["text"]
    return max(named, key=lambda it: (len(it[2]) > 1, -overflowing(*it), -skipped(*it), len(it[2])), default=default)


def is_heading(name: str) -> bool:
    return len(name.split()) <= 4 and not name.endswith(("?", "!", "."))


def _records(
    file: DataFile, lines: Iterable[str], above: int, separator: str, bare: bool, width: int
) -> Iterator[tuple[int, list[str], str]]:
    """Yield each record's line number, its cells and its text."""
    taken: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    quote = None if bare else '"'
    reader = csv.reader(remembered(), delimiter=separator, quotechar=quote, strict=True, skipinitialspace=True)
    while True:
        number = above + reader.line_num + 1
        taken.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            problem = f"a quote is left open or stands inside a quoted cell ({error}). Write it doubled."
            raise row_error(file, f"line {number}", problem) from error
        split = [line.rstrip("\n").split(separator) for line in taken] if len(taken) > 1 < width else []
        if not (split and all(len(each) == width and each[0].strip() for each in split)):
            yield number, cells, "".join(taken)
        elif separator == "\t":  # Every line is a whole row, so the quotes belong to the text.
            yield from ((number + index, each, "") for index, each in enumerate(split))
        elif all(each[0].isdecimal() for each in split) and all(int(a[0]) + 1 == int(b[0]) for a, b in pairwise(split)):
            problem = f"a quote is left open until line {number + len(split) - 1}, which joins rows. Write it doubled."
            raise row_error(file, f"line {number}", problem)
        else:
            yield number, cells, "".join(taken)


def _trimmed(cell: str, record: str, separator: str, role: str | None) -> str:
    """Strip a cell, unless it is quoted. The spaces between a prompt and its completion stay, quoted or not."""
    text = cell.strip()
    if (text != cell or role) and '"' + cell.replace('"', '""') + '"' in record:
        return cell
    if role == "completion" and text and f"{separator} " in record:
        before = record[: record.rfind(text)]  # The reader has dropped the cell's leading spaces.
        unspaced = before.rstrip(" ")
        return before[len(unspaced) :] + text if unspaced.endswith(separator) else text
    return cell.lstrip() if role == "prompt" else text


def _lenient(lines: Iterable[str], separator: str) -> Iterator[Numbered]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for cells in reader:
        yield reader.line_num, [cell.strip() for cell in cells]


def _quoted_properly(lines: list[str], separator: str) -> bool:
    try:
        for _ in csv.reader(lines, delimiter=separator, strict=True):
            pass
    except csv.Error as error:  # The head may end inside a cell.
        return "end of data" in str(error) and len(lines) > HEAD_LINES - TITLE_ROWS
    return True

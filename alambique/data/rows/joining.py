"""Join the several columns that fill one role. The row gains a column called `A + B`, which is read like any other."""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from alambique.config.values import COLUMN_JOINER, joined_columns
from alambique.data.files.data_file import DataFile
from alambique.data.files.header import Header, Named, flag, found
from alambique.data.files.tables import IsHeader
from alambique.data.rows.cells import is_blank, written
from alambique.errors import InputError

ANSWER_ROLES = ("label", "answer", "completion")
CHECKED_ROWS = 1000  # A column that none of these has is taken to be misspelled.

Joins = list[tuple[str, str, dict[str, str]]]  # Each has a role, its joined name, and the file's name for each part.


def _wanted(named: Named | None) -> tuple[tuple[str, str], ...]:
    return tuple((role, name) for role, name in (named or {}).items() if COLUMN_JOINER in name)


@lru_cache(maxsize=1024)
def _joins(names: tuple[str, ...], wanted: tuple[tuple[str, str], ...]) -> Joins:
    """Return the joins that these columns have a part for. JSON rows often leave out a key that is empty."""
    joins = []
    for role, name in wanted:
        parts = {part: Header(names, {role: part}).given(role, required=False) for part in name.split(COLUMN_JOINER)}
        if name not in names and any(parts.values()):
            joins.append((role, name, {part: column or "" for part, column in parts.items()}))
    return joins


def as_named(columns: Mapping[Any, Any] | None) -> dict[Any, str]:
    """Return a Python caller's columns, with each list of them under its joined name."""
    return {role: joined_columns(names) for role, names in (columns or {}).items()}


def without_joined(row: dict[str, Any], named: Named) -> dict[str, Any]:
    """Return a row's own columns."""
    if not (wanted := _wanted(named)):
        return row
    own = {name: cell for name, cell in row.items() if name not in dict(wanted).values()}
    joined = [name for _, name, _ in _joins(tuple(own), wanted)]
    return {name: cell for name, cell in row.items() if name not in joined}


def is_joined(name: str, row: Mapping[str, Any]) -> bool:
    return COLUMN_JOINER in name and isinstance(row.get(name), dict)


def knowing_joined(is_header: IsHeader, named: Named | None) -> IsHeader:
    """Return a test for a table's header that counts the joined columns among its names."""
    if not (wanted := _wanted(named)):
        return is_header
    return lambda names: is_header([*names, *(name for _, name, _ in _joins(tuple(dict.fromkeys(names)), wanted))])


def with_joined(file: DataFile, rows: Iterable[tuple[int, Any]], named: Named | None) -> Iterator[tuple[int, Any]]:
    """Add the joined columns to each row: for an answer an object, and for an input a line for each part."""
    wanted, rows = _wanted(named), iter(rows)
    head = list(islice(rows, CHECKED_ROWS if wanted else 0))
    names = tuple(dict.fromkeys(name for _, row in head if isinstance(row, dict) for name in row))
    for role, _, parts in _joins(names, wanted):
        if lacking := [part for part, column in parts.items() if not column]:
            raise InputError(f"{file}: {flag(role, lacking[0])}: no such column {found(names)}. Fix or remove it.")
    for number, row in chain(head, rows):
        for role, name, parts in _joins(tuple(row), wanted) if wanted and isinstance(row, dict) else ():
            cells = {part: None if is_blank(row.get(column)) else row[column] for part, column in parts.items()}
            filled = {part: cell for part, cell in cells.items() if cell is not None}
            if role in ANSWER_ROLES:
                row[name] = cells if filled else None
            else:
                row[name] = "\n".join(f"{part}: {_text(cell)}" for part, cell in filled.items())
        yield number, row


def _text(cell: Any) -> str:
    return cell.strip() if isinstance(cell, str) else written(str(cell) if isinstance(cell, bytes) else cell, "text")

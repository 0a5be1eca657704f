"""Read the rows of an exam's files, with errors that name the line and a note of which column took which role."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar

from alambique.data.files.data_file import DataFile, row_error
from alambique.data.files.finding import find_files
from alambique.data.files.header import Header, Named, Usage, field_key, header_of
from alambique.data.files.splits import Purpose
from alambique.data.files.tables import Implied, IsHeader
from alambique.data.rows.cells import clean, is_blank
from alambique.data.rows.readers import read_rows
from alambique.data.rows.tools import share_tools
from alambique.errors import InputError

MAX_ROWS = 1_000_000

Parsed = TypeVar("Parsed")


@dataclass(frozen=True, slots=True)
class Row:
    file: DataFile
    place: str
    fields: dict[str, Any]  # These are the cells under the names that the file gives them.
    named: Named = field(default_factory=dict, repr=False)
    usage: Usage = field(default_factory=Usage, repr=False, compare=False)

    @property
    def header(self) -> Header:
        return header_of(tuple(self.fields), tuple(self.named.items()))

    @property
    def cells(self) -> dict[str, Any]:
        return {field_key(name): cell for name, cell in self.fields.items()}

    def column(self, keys: Iterable[str], *roles: str) -> str | None:
        """Return the column that the user named for one of `roles`, or else the first of `keys` that holds anything."""
        filled = (name for name in self.header.every(keys) if not is_blank(self.fields[name]))
        return self.header.given(*roles) or next(filled, None)

    def take(self, name: str | None, role: str) -> Any:
        """Return a cell, or None if it is blank, and record its column as filling `role`."""
        if name is None:
            return None
        self.usage.roles.setdefault(name, role)
        return None if is_blank(self.fields[name]) else self.fields[name]

    def find(self, role: str, keys: Iterable[str], *other_roles: str) -> Any:
        return self.take(self.column(keys, role, *other_roles), role)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, RecursionError) as error:
            raise row_error(self.file, self.place, str(error)) from error


def as_text(value: Any, name: str) -> str:
    return str(value) if isinstance(value, int | float) else clean(value, name)


def exam_rows(
    spec: str,
    columns: Named | None,
    is_header: IsHeader,
    parse: Callable[[Row], Parsed],
    implied: Implied | None = None,
    limit: int | None = None,
    purpose: Purpose = "test",
) -> list[Parsed]:
    """Return what `parse` makes of each of the first `limit` rows. A bare text is a row with the column `text`."""
    usage, named = Usage(), columns or {}
    files = find_files(spec, purpose)
    stream = ((file, at, share_tools(row)) for file in files for at, row in read_rows(file, is_header, implied, named))
    # The rows are counted before any is parsed, which takes several times as long.
    rows = list(islice(stream, min(limit or MAX_ROWS + 1, MAX_ROWS + 1)))
    if len(rows) > MAX_ROWS:
        raise InputError(f"{spec}: over {MAX_ROWS:,} rows, the limit. Give a part of it.")
    if not rows:
        raise InputError(f"{spec}: no rows.")
    parsed: list[Parsed] = []
    for file, place, found in rows:
        if not isinstance(found, str | dict):
            raise row_error(file, place, f'expected an object such as {{"prompt": "…"}}, found {found!r:.40}.')
        row = Row(file, place, {"text": found.rstrip("\n")} if isinstance(found, str) else found, named, usage)
        usage.see(row.fields)
        try:
            parsed.append(parse(row))
        except (ValueError, RecursionError) as error:
            raise row_error(file, place, str(error)) from error
    usage.report(spec, named)
    return parsed

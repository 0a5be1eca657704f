"""Read the rows of an exam's files, with errors that name the line and a note of which column took which role."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from alambique.data.files.finding import DataFile, find_files, row_error
from alambique.data.files.header import Header, Named, Usage, field_key
from alambique.data.files.tables import Implied, IsHeader
from alambique.data.rows.cells import clean, is_blank
from alambique.data.rows.readers import read_rows
from alambique.errors import InputError

if TYPE_CHECKING:
    from alambique.data.files.hub_sets import Purpose

MAX_ROWS = 1_000_000

Parsed = TypeVar("Parsed")


@dataclass(frozen=True)
class Row:
    file: DataFile
    place: str
    fields: dict[str, Any]  # These are the cells under the names that the file gives them.
    named: Named = field(default_factory=dict, repr=False)
    usage: Usage = field(default_factory=Usage, repr=False, compare=False)

    @cached_property
    def header(self) -> Header:
        return Header(self.fields, self.named)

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
    purpose: "Purpose" = "test",
) -> list[Parsed]:
    """Return what `parse` makes of each of the first `limit` rows. A bare text is a row with the column `text`."""
    parsed: list[Parsed] = []
    usage, named = Usage(), columns or {}
    for file in find_files(spec, purpose):
        if len(parsed) == limit:
            break
        for place, found in read_rows(file, is_header, implied, named):
            if len(parsed) == limit:
                break
            if len(parsed) == MAX_ROWS:
                raise InputError(f"{spec}: over {MAX_ROWS:,} rows, the limit for an exam. Give a part of it.")
            if not isinstance(found, str | dict):
                raise row_error(file, place, f'expected an object such as {{"prompt": "…"}}, found {found!r:.40}.')
            row = Row(file, place, {"text": found.rstrip("\n")} if isinstance(found, str) else found, named, usage)
            usage.see(row.fields)
            with row.blamed():
                parsed.append(parse(row))
    if not parsed:
        raise InputError(f"{spec}: no rows.")
    usage.report(spec, named)
    return parsed

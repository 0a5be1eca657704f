"""Look columns up by name, however the name was typed, and record which of them were used."""

import logging
import os
import re
import shlex
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from alambique.config.values import COLUMN_JOINER
from alambique.errors import InputError
from alambique.formatting import first_few

Named = Mapping[Any, str]  # It maps a role to the column that the user named for it.

WORD = re.compile(r"[^\W\d_]{2}|[^\W\d_\x00-\u024f]")
IDENTIFIER = re.compile(r"(?i:(?:^|[\W_])(?:id|idx|uuid|guid|hash|answer_origin))$|[a-z]I[Dd]$")
NOT_WORDS = re.compile(r"true|false|https?://\S+|\S+\.(?:csv|jsonl?|txt|xlsx|png|jpe?g|pdf|wav)|[\da-f-]{16,}", re.I)
NUMBERING = re.compile(r"\W*(?:q|questao|question|item)?\W*\d+\W*")

log = logging.getLogger(__name__)


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """Fold case, accents and surrounding spaces, so that `Conteúdo ` and `conteudo` are the same."""
    letters = unicodedata.normalize("NFKD", name.casefold().lstrip("\ufeff"))
    return "".join(letter for letter in letters if not unicodedata.combining(letter)).strip()


@lru_cache(maxsize=4096)
def field_key(name: str) -> str:
    """Fold punctuation too, so that `answerKey`, `answer_key` and `Answer Key` are the same."""
    return "".join(filter(str.isalnum, plain_name(name)))


def flag(role: str, name: str) -> str:
    return f"--column {shlex.quote(f'{role}={name.strip():.60}')}"


def found(names: Iterable[str]) -> str:
    return f"(found: {first_few([f'{name.strip():.40}' for name in names], 12) or 'nothing'})"


def ambiguous(role: str, names: Sequence[str]) -> ValueError:
    if len({name.strip() for name in names}) == 1:
        return ValueError(f'two columns are called "{names[0].strip():.40}". Rename one.')
    quoted = " or ".join(f'"{name:.40}"' for name in names[:5])
    flags = [flag(role, name) for name in names[:5]]
    both = f" To read both as one input, add {' '.join(flags)}." if role == "text" and len(names) == 2 else ""
    return ValueError(f"the {role} may be {quoted}. Add {' or '.join(flags)}.{both}")


class Header:
    """Looks up a row's columns by role. A column that the user named fills no other role."""

    def __init__(self, names: Iterable[str], named: Named | None = None) -> None:
        self.names, self.named = list(names), named or {}
        taken = {name for wanted in self.named.values() for name in self._matches(wanted)}
        self._free: dict[str, list[str]] = {}
        for name in self.names:
            if name not in taken:
                self._free.setdefault(field_key(name), []).append(name)

    def _matches(self, wanted: str) -> list[str]:
        for fold in (str.strip, plain_name, field_key):
            if matches := [name for name in self.names if fold(name) == fold(wanted) != ""]:
                return matches
        return []

    def given(self, *roles: str, required: bool = True) -> str | None:
        """Return the column that the user named for the first of `roles` that has one."""
        for role in roles:
            if role in self.named:
                if len(matches := self._matches(self.named[role])) > 1:
                    raise ambiguous(role, matches)
                if required and not matches:
                    raise ValueError(f'no "{self.named[role]:.60}" field {found(self.names)}. Check its spelling.')
                return matches[0] if matches else None
        return None

    def every(self, keys: Iterable[str]) -> list[str]:
        return [name for key in keys for name in self._free.get(key, ())]

    def first(self, role: str, keys: Iterable[str]) -> str | None:
        """Return the column with the earliest of `keys`."""
        for key in keys:
            matches = self.every([key])
            matches = [name for name in matches if plain_name(name) == key] or matches
            if len(matches) > 1:
                raise ambiguous(role, matches)
            if matches:
                return matches[0]
        return None

    def pick(self, role: str, keys: Iterable[str], required: bool = True) -> str | None:
        return self.given(role, required=required) if role in self.named else self.first(role, keys)

    def offers(self, keys: Iterable[str], *roles: str) -> bool:
        """Say whether the column that the user named for one of `roles` is there, or else one of `keys`."""
        wanted = next((self.named[role] for role in roles if role in self.named), None)
        return bool(self._matches(wanted) if wanted else self.every(keys))

    def present(self, named: Named | None) -> dict[Any, str]:
        """Return the part of `named` whose columns are here."""
        return {role: name for role, name in (named or {}).items() if self._matches(name)}

    def has(self, *keys: str) -> bool:
        return all(self.every([key]) for key in keys)


@lru_cache(maxsize=1024)
def header_of(names: tuple[str, ...], named: tuple[tuple[str, str], ...]) -> Header:
    """Return the header that all rows with these columns share."""
    return Header(names, dict(named))


def has_words(cell: Any) -> bool:
    return isinstance(cell, str) and bool(WORD.search(cell))


def is_numbering(cell: Any) -> bool:
    """Say whether a cell only numbers its row, as `7`, `7.` and `Questão 7` do."""
    return isinstance(cell, int | float) or (isinstance(cell, str) and bool(NUMBERING.fullmatch(plain_name(cell[:40]))))


def possible_texts(row: Mapping[str, Any]) -> list[str]:
    """Return the columns of strings that are not ids, files' names or truth values."""
    strings = (name for name, cell in row.items() if isinstance(cell, str) and not NOT_WORDS.fullmatch(cell.strip()))
    return [name for name in strings if not IDENTIFIER.search(name.strip())]


def likely_texts(row: Mapping[str, Any]) -> list[str]:
    """Return the columns that hold words, the longest first."""
    return sorted((name for name in possible_texts(row) if has_words(row[name])), key=lambda name: -len(row[name]))


OWN_ROLES = ("answerorigin", "answerspans")  # Alambique writes these columns, so they need no mention.


class Usage:
    """Records which column took which role, over the rows that were read, so that the others can be named."""

    def __init__(self) -> None:
        self.roles: dict[str, str] = {}  # It maps a column to its role.
        self.marker: str | None = None  # This is the first mark of a chat template that the rows held.
        self.own_form = False  # Alambique wrote the file, so the named columns are meant for another.
        self._seen: dict[str, Any] = {}

    def see(self, names: Iterable[str]) -> None:
        if len(self._seen) < 1000:  # Some files have new keys in every row.
            self._seen.update(dict.fromkeys(names))

    @property
    def unused(self) -> list[str]:
        parts = {field_key(part) for name in self.roles for part in name.split(COLUMN_JOINER)}
        return [name for name in self._seen if name not in self.roles and field_key(name) not in {*parts, *OWN_ROLES}]

    def __str__(self) -> str:
        used = ", ".join(f"{role}={name.strip():.40}" for name, role in self.roles.items() if role not in OWN_ROLES)
        unused = first_few([f"{name.strip():.40}" for name in self.unused], 40)
        return f"{used or 'none'}{f'; unused: {unused}' if unused else ''}"

    def check(self, place: str, named: Named | None) -> None:
        """Refuse a --column that had no effect, since the rows would not mean what the user said."""
        used, seen = set(map(field_key, self.roles)), set(map(field_key, self._seen))
        for role, name in (named or {}).items():
            # Rows that `label` wrote have their answers under its own names, whatever the examples called them.
            there = field_key(name) in seen
            stood_in = role in ("label", "answer", "completion") and not there and used & {"label", "completion"}
            if seen and field_key(name) not in used and not stood_in:
                cause = f"the role {role} has no use for these rows" if there else f"no such column {found(self._seen)}"
                raise InputError(f"{place}: {flag(role, name)}: {cause}. Fix or remove it.")

    def report(self, place: str, named: Named | None) -> None:
        """Check the named columns, and log the roles unless every column is called after its own."""
        if self.own_form:
            return
        self.check(place, named)
        if self.unused or any(field_key(name) not in (role, "state", "text") for name, role in self.roles.items()):
            shown = os.path.relpath(place) if os.path.isabs(place) and place.startswith(os.getcwd()) else place
            log.info("Columns of %s: %s.", shown, self)

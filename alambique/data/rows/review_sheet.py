"""Recognise the rows of review.xlsx, in which a person corrects answers, and put each fix in its answer's place."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from alambique.data.files.header import field_key
from alambique.data.rows.cells import is_blank
from alambique.data.rows.columns import ORIGIN

COLUMNS = ("input", "answer", "suggested", "corrected")
NONE = ('""', "“”")  # This corrects an answer to "none", since an empty cell changes nothing. Editors curl the quotes.


def is_review(names: Iterable[str]) -> bool:
    return bool(_columns(tuple(names)))


@lru_cache(maxsize=1024)
def _columns(names: tuple[str, ...]) -> dict[str, str]:
    """Return the file's name for each column, or nothing for other rows. `suggested` may have been deleted."""
    found = {key: name for name in names if (key := field_key(name)) in COLUMNS}
    return found if found.keys() >= {"input", "answer", "corrected"} else {}


def with_fix(row: dict[str, Any]) -> dict[str, Any]:
    """Return a row of the sheet with just its own columns, and with any fix as its answer."""
    names = _columns(tuple(row))
    cells = {key: row[names[key]] for key in ("input", "answer", "corrected")}
    if is_blank(fix := cells["corrected"]):
        return cells
    return cells | {"answer": "" if str(fix).strip() in NONE else fix, ORIGIN: "corrected"}

"""Read one cell as text, a list or a truth value, in the same way for every command."""

import ast
import json
import re
import unicodedata
import warnings
from typing import Any

from alambique.data.files.data_file import is_unicode
from alambique.data.files.header import plain_name

MAX_LITERAL_CHARS = 1 << 20  # Python's parser takes hundreds of bytes for each character.
MAX_DEPTH = 100
TRUTH = dict.fromkeys(("true", "verdadeiro", "yes", "sim"), True) | dict.fromkeys(
    ("false", "falso", "no", "nao"), False
)
# numpy prints an array without commas, and Python would join its strings into one.
STRING_THEN_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|\})(\s+(?=['"{]))?""")


def clean(value: Any, name: str) -> str:
    """Return a cell's text in NFC, with \\n for line ends. A cell that is only whitespace is empty."""
    if value is None:
        return ""
    if not isinstance(value, str):
        raise ValueError(f'"{name}" holds {value!r:.40}, not text. Make it a string, or name another field.')
    if not is_unicode(value):
        raise ValueError(f'"{name}" holds half of a surrogate pair, as when an emoji is cut in two. Remove it.')
    if "\r" in value:
        value = value.replace("\r\n", "\n").replace("\r", "\n")
    value = value.rstrip("\0")  # Fixed-width exports pad with these.
    return "" if value.isspace() else unicodedata.normalize("NFC", value)


def written(value: Any, name: str) -> str:
    """Return a cell as a model should write it: text as it is, and any other value as JSON with its accents."""
    if isinstance(value, bytes):
        raise ValueError(f'"{name}" holds bytes, not text. Make it a string, or name another field.')
    if isinstance(value, dict | list | int | float):
        value = None if value != value else json.dumps(value, ensure_ascii=False, default=str)  # pandas writes NaN.
    return clean(value if value is None else str(value), name)


def shallow(value: Any) -> Any:
    """Return a value that a template will walk, or refuse one that is nested too deeply for that."""
    level = [value]
    for _ in range(MAX_DEPTH):
        nested = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := [inner for each in nested for inner in each]):
            return value
    raise ValueError(f"a tool or a call is nested over {MAX_DEPTH} levels deep, the limit. Flatten it.")


def is_blank(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def truth(value: Any) -> bool | None:
    """Return what a boolean says, however a spreadsheet spelled it, and None for any other value."""
    return value if isinstance(value, bool) else TRUTH.get(plain_name(value[:12])) if isinstance(value, str) else None


def structure(cell: Any) -> Any:
    """Return the list or object that a cell spells in JSON or in Python, and any other cell as it is."""
    if not (isinstance(cell, str) and cell.lstrip().startswith(("[", "{"))):
        return cell
    try:
        return json.loads(cell, strict=False)
    except ValueError:
        if len(cell) > MAX_LITERAL_CHARS:
            return cell
    try:
        with warnings.catch_warnings(action="ignore"):  # An unknown escape is a warning.
            value = ast.literal_eval(STRING_THEN_GAP.sub(lambda m: m[1] + ("," if m[2] else ""), cell.strip()))
    except (SyntaxError, ValueError, TypeError, MemoryError):
        return cell
    return value if isinstance(value, list | dict) else cell


def listed(cell: Any) -> Any:
    """Return a cell that must hold several values: `["a", "b"]`, `['a', 'b']` or `a|b`."""
    if not isinstance(value := structure(cell), str):
        return value
    if "|" not in value and value.lstrip().startswith(("[", "{")):
        raise ValueError(f'{value!r:.60} is not a list. Write it as ["a", "b"] or as a|b.')
    return value.split("|")

"""Say whether a generated answer is the expected one: as text, by its final number, or as JSON."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from alambique.task.numbers import FINAL, final_number, is_number, without_markup

NO_JSON = object()
_OPENING = re.compile(
    r"\{|\[(?!(?!true|false|null)[^\W\d][\w ]*\])"
)  # Words in brackets, as in [Answer], open nothing.


def json_values(text: str) -> Iterator[Any]:
    """Yield the objects and lists in a text, up to the first broken one, whose parts are no values of their own."""
    position = 0
    while opening := _OPENING.search(text, position):
        try:
            value, position = json.JSONDecoder().raw_decode(text, opening.start())
        except (ValueError, RecursionError):
            return
        yield value


def first_json(text: str) -> Any:
    """Return the first object or list in the text, as within a code fence, or else the whole text as JSON."""
    try:
        return next(json_values(text), NO_JSON) if _OPENING.search(text) else json.loads(text)
    except ValueError:
        return NO_JSON


def same_json(found: Any, wanted: Any) -> bool:
    """Compare two JSON values as == does, except that true does not equal 1."""
    if isinstance(found, dict) and isinstance(wanted, dict):
        return found.keys() == wanted.keys() and all(same_json(found[key], wanted[key]) for key in found)
    if isinstance(found, list) and isinstance(wanted, list):
        return len(found) == len(wanted) and all(map(same_json, found, wanted))
    return found is not NO_JSON and found == wanted and isinstance(found, bool) == isinstance(wanted, bool)


def _plain(text: str) -> str:
    """Return the text without a box or emphasis around the whole of it."""
    text = unicodedata.normalize("NFC", text.strip())
    wrapped = re.fullmatch(r"(\$*|\*\*)\s*\\(boxed|text\w*)\{.*\}\s*\1|\*\*[^*]+\*\*", text, re.DOTALL)
    return without_markup(text).strip() if wrapped else text


MATCHES: dict[str, Callable[[str, str], bool]] = {
    "exact": lambda reply, expected: _plain(reply) == _plain(expected),
    "number": lambda reply, expected: bool(final_number(reply) & final_number(expected)),
    "json": lambda reply, expected: same_json(first_json(reply), first_json(expected)),
}


def can_match(match: str, expected: str) -> bool:
    return MATCHES[match](expected, expected)


def likeliest_match(answers: Sequence[str]) -> str:
    if all(FINAL in answer or is_number(answer) for answer in answers):
        return "number" if all(map(final_number, answers)) else "exact"
    structured = (answer.strip()[:1] + answer.strip()[-1:] in ("{}", "[]") for answer in answers)
    return "json" if all(structured) and all(first_json(answer) is not NO_JSON for answer in answers) else "exact"

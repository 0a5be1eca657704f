"""Is a generated answer the expected one: as text, by its final number, or as JSON?"""

import json
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

FINAL = "####"  # GSM8K's mark before the result
NUMBER = re.compile(r"(?:(?<![\w)])[-−])?\d+(?:[.,]\d+|[\u00a0\u202f]\d{3}(?!\d))*(?:[eE][-+]?\d{1,3}\b)?")
NO_JSON = object()


def final_number(text: str) -> set[Decimal]:
    """The number after ####, or else the last one, as English and as Portuguese would read it: 1,500 is both."""
    marked = NUMBER.findall(text.partition(FINAL)[2])
    numbers = marked[:1] or NUMBER.findall(text)[-1:]
    readings = set()
    for written in numbers:
        number = "".join(written.split())  # thousands may be set apart by no-break spaces
        for group, point in (",.", ".,"):
            if re.fullmatch(rf"[-−]?(\d+|[1-9]\d{{0,2}}(\{group}\d{{3}})+)(\{point}\d+)?([eE].+)?", number):
                readings.add(Decimal(number.replace("−", "-").replace(group, "").replace(point, ".")))
    return readings


def first_json(text: str) -> Any:
    """The whole text, or else the object or list that it first opens, as within a code fence or after a preamble."""
    opening = re.search(r"[{\[]", text)
    try:
        return json.JSONDecoder().raw_decode(text, opening.start())[0] if opening else json.loads(text)
    except (ValueError, RecursionError):
        return NO_JSON


def _same(found: Any, wanted: Any) -> bool:
    """As ==, but true is not 1."""
    if isinstance(found, dict) and isinstance(wanted, dict):
        return found.keys() == wanted.keys() and all(_same(found[key], wanted[key]) for key in found)
    if isinstance(found, list) and isinstance(wanted, list):
        return len(found) == len(wanted) and all(map(_same, found, wanted))
    return found is not NO_JSON and found == wanted and isinstance(found, bool) == isinstance(wanted, bool)


MATCHES: dict[str, Callable[[str, str], bool]] = {
    "exact": lambda reply, expected: reply.strip() == expected.strip(),
    "number": lambda reply, expected: bool(final_number(reply) & final_number(expected)),
    "json": lambda reply, expected: _same(first_json(reply), first_json(expected)),
}


def can_match(match: str, expected: str) -> bool:
    return MATCHES[match](expected, expected)


def likeliest_match(answers: Sequence[str]) -> str:
    if all(FINAL in answer or NUMBER.fullmatch(answer.strip()) for answer in answers):
        return "number" if all(map(final_number, answers)) else "exact"
    structured = (answer.strip()[0] in "{[" and answer.strip()[-1] in "}]" for answer in answers)
    return "json" if all(structured) and all(first_json(answer) is not NO_JSON for answer in answers) else "exact"

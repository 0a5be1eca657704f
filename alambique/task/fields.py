"""Find the values of JSON answers, and learn from many rows which fields are copied and which are categories."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

MAX_DEPTH = 32
COPIED_SHARE = 0.5  # A field is copied if at least this share of its values stands in the prompt.
ROWS_PER_CATEGORY = 3  # A field holds categories if its values are seen this often, on average.
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|[{}\[\],:]|[^\s{}\[\],:"]+', re.DOTALL)

Path = tuple[str, ...]  # These are the keys from the root, with "[]" for the items of a list.


@dataclass(frozen=True)
class Leaf:
    """Describes one string, number, boolean or null of an answer."""

    path: Path
    value: Any
    start: int  # The span of a string leaves out its quotes.
    stop: int
    within: tuple[int, ...]  # These are the offsets of the objects and lists that hold it, outermost first.


def parse_structure(text: str) -> dict[str, Any] | list[Any] | None:
    """Return the object or list that the whole of `text` spells, or None."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    shallow = text.count("{") + text.count("[") <= MAX_DEPTH
    return value if isinstance(value, dict | list) and (shallow or _within_depth(value, MAX_DEPTH)) else None


def _within_depth(value: Any, depth: int) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth >= 0 and all(_within_depth(each, depth - 1) for each in inner)


def leaves(answer: str) -> list[Leaf]:
    """Return the values of a JSON answer in the order of the text, or nothing if it is not an object or a list."""
    if parse_structure(answer) is None:
        return []
    found, path, within, expects_key = [], list[str](), list[int](), False
    for token in _TOKEN.finditer(answer):
        text = token[0]
        if text in "{[":
            path.append("[]")
            within.append(token.start())
            expects_key = text == "{"
        elif text in "}]":
            del path[-1], within[-1]
        elif text in ",:":
            expects_key = text == "," and answer[within[-1]] == "{"
        elif expects_key:
            path[-1] = _value(text)
        else:
            quoted = text[0] == '"'
            found.append(Leaf(tuple(path), _value(text), token.start() + quoted, token.end() - quoted, (*within,)))
    return found


def _value(token: str) -> Any:
    return token[1:-1] if token[0] == '"' and "\\" not in token else json.loads(token)  # The first is much faster.


def places(value: Any, prompt: str) -> list[int]:
    """Return the offsets at which a string value stands in the prompt as whole words."""
    if not (isinstance(value, str) and value.strip()):
        return []
    found, start = [], prompt.find(value)
    while start >= 0:
        before, after = prompt[start - 1 : start], prompt[start + len(value) : start + len(value) + 1]
        if not ((before.isalnum() and value[0].isalnum()) or (after.isalnum() and value[-1].isalnum())):
            found.append(start)
        start = prompt.find(value, start + 1)
    return found


@dataclass(frozen=True)
class Fields:
    copied: frozenset[Path]
    categories: frozenset[Path]

    @staticmethod
    def learn(pairs: Iterable[tuple[str, str]]) -> "Fields":
        """Sort the string fields of (prompt, answer) pairs into copied ones, categories, and the rest."""
        values: defaultdict[Path, Counter[str]] = defaultdict(Counter)
        in_prompt: Counter[Path] = Counter()
        for prompt, answer in pairs:
            for leaf in leaves(answer):
                if isinstance(leaf.value, str) and leaf.value:
                    values[leaf.path][leaf.value] += 1
                    in_prompt[leaf.path] += bool(places(leaf.value, prompt))
        copied = {path for path, seen in values.items() if in_prompt[path] >= COPIED_SHARE * seen.total()}
        repeated = {path for path, seen in values.items() if seen.total() >= ROWS_PER_CATEGORY * len(seen)}
        return Fields(frozenset(copied), frozenset(repeated - copied))

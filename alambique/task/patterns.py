"""Recognise a prompt without holding its text, as digests of its fixed parts with gaps between them for what varies.

Spacing is ignored, and any date or time stands for any other, since a log of one day shows only one date.
"""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from typing import Literal

_MONTH = r"(?:jan|fe[bv]|mar|a[pb]r|ma[yi]|ju[nl]|aug|ago|se[pt]|oct|out|nov|de[cz])[a-zç]{0,6}\.?"
_WEEKDAY = r"(?:mon|tues|wednes|thurs|fri|satur|sun)day|(?:segunda|terça|quarta|quinta|sexta)-feira|sábado|domingo"
_TIME = r"\d\d?:\d\d(?::\d\d(?:\.\d{1,9})?)?(?: ?[ap]m|z|[+-]\d\d:?\d\d)?"
_DAY = (
    r"\d{4}[-/]\d\d?[-/]\d\d?|\d\d?/\d\d?/\d{2,4}|\d\d?[-.]\d\d?[-.]\d{4}"
    rf"|{_MONTH} \d\d?(?:st|nd|rd|th)?,? \d{{4}}|(?:\d\d?(?:st|nd|rd|th)? (?:de |of )?)?{_MONTH},? (?:de )?\d{{4}}"
)
DAY = re.compile(rf"\b(?:{_DAY})", re.IGNORECASE)
MOMENT = re.compile(rf"\b(?:(?:{_DAY})(?:[t ]{_TIME})?|{_TIME}|{_WEEKDAY})\b", re.IGNORECASE)
TOKEN = re.compile(rf"({MOMENT.pattern})|\w+(?:[.@'-]\w+)*|\S", re.IGNORECASE)
ANY_MOMENT = "<moment>"
SHORTEST_PART = 3  # Fewer shared tokens between two gaps are a coincidence.
NAME_WORDS, NAME_TOKENS = 6, 16
OPENING, CLOSING = frozenset(":>\"'`“"), frozenset("<\"'`”")

Gap = Literal["none", "name", "text"]  # The student reads what fills a `text`, and never a `name`.


@dataclass(frozen=True)
class Tokens:
    text: str

    @cached_property
    def _found(self) -> list[re.Match[str]]:
        return list(TOKEN.finditer(self.text))

    @cached_property
    def words(self) -> list[str]:
        return [ANY_MOMENT if found[1] else found[0] for found in self._found]

    def between(self, start: int, stop: int) -> str:
        return self.text[self._found[start].start() : self._found[stop - 1].end()] if start < stop else ""

    def breaks_line_before(self, index: int) -> bool:
        return (
            0 < index < len(self._found)
            and "\n" in self.text[self._found[index - 1].end() : self._found[index].start()]
        )


def digest(words: Sequence[str]) -> str:
    return hashlib.sha256(" ".join(words).encode(errors="replace")).hexdigest()[:32]


def is_name(text: str) -> bool:
    """Say whether a text could be a name, an id or a number, such as "Ana de Souza", and no instruction."""
    words = text.split()
    return len(words) <= NAME_WORDS and not any(len(word) > 3 and word.isalpha() and word.islower() for word in words)


@dataclass(frozen=True)
class Pattern:
    parts: tuple[tuple[int, str], ...]  # Each is a count of tokens, and their digest.
    gaps: tuple[Gap, ...]  # There is one before each part, and one after the last.

    @staticmethod
    def of(parts: Sequence[Sequence[str]], gaps: Sequence[Gap]) -> "Pattern":
        return Pattern(tuple((len(part), digest(part)) for part in parts), tuple(gaps))

    def fill(self, tokens: Tokens) -> list[str] | None:
        """Return what stands in each gap, or None if the text does not fit."""
        words, position, filled = tokens.words, 0, []
        room = [{"none": 0, "name": NAME_TOKENS, "text": len(words)}[gap] for gap in self.gaps]
        for index, (size, wanted) in enumerate(self.parts):
            first = max(position, len(words) - size - room[-1]) if index == len(self.parts) - 1 else position
            starts = range(first, min(position + room[index], len(words) - size) + 1)
            start = next((start for start in starts if digest(words[start : start + size]) == wanted), None)
            if start is None:
                return None
            filled.append(tokens.between(position, start))
            position = start + size
        filled.append(tokens.between(position, len(words)))
        names = (text for text, gap in zip(filled, self.gaps, strict=True) if gap == "name")
        return filled if all(is_name(text) or len(text.split()) == 1 for text in names) else None

    def read(self, tokens: Tokens) -> list[str] | None:
        """Return the texts that the student reads, or None if the text does not fit."""
        if (filled := self.fill(tokens)) is None:
            return None
        return [text for text, gap in zip(filled, self.gaps, strict=True) if gap == "text" and text]


def align(texts: Sequence[Tokens]) -> Pattern:
    """Return the pattern of what similar texts share, with a gap for any text wherever one of them differs."""
    parts = [texts[0].words]
    pattern = Pattern.of(parts, ["text", "text"])
    for text in texts[1:]:
        if pattern.fill(text) is None:
            parts = _shared_parts(parts, text.words)
            pattern = Pattern.of(parts, ["text"] * (len(parts) + 1))
    return pattern


def _shared_parts(parts: list[list[str]], words: list[str]) -> list[list[str]]:
    known = [word for part in parts for word in (*part, "")][:-1]  # No token is empty, so no block spans two parts.
    head = _common_start(known, words)
    tail = _common_start(known[head:][::-1], words[head:][::-1])
    middle = known[head : len(known) - tail]
    blocks = SequenceMatcher(None, middle, words[head : len(words) - tail], autojunk=False).get_matching_blocks()
    inner = [middle[block.a : block.a + block.size] for block in blocks if block.size >= SHORTEST_PART]
    return [part for part in (known[:head], *inner, known[len(known) - tail :]) if part]


def _common_start(one: Sequence[str], other: Sequence[str]) -> int:
    return next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def template_of(texts: Sequence[Tokens], keep_moments: bool) -> Pattern | None:
    """Return the fixed start and end around the texts' own words, or None if they have neither.

    People's own sentences also start alike, so a template must end at a colon, a quote, a tag or a line's end.
    With `keep_moments` it holds no date or time, which then reaches the student.
    """
    first = texts[0]
    words = ["" if keep_moments and word == ANY_MOMENT else word for word in first.words]
    shortest = min(len(text.words) for text in texts)
    head = min(shortest - 1, *(_common_start(words, text.words) for text in texts))
    head = next((n for n in range(head, 0, -1) if words[n - 1] in OPENING or first.breaks_line_before(n)), 0)
    tail = min(shortest - head - 1, *(_common_start(words[::-1], text.words[::-1]) for text in texts))
    tail = next((n for n in range(tail, 0, -1) if words[-n] in CLOSING or first.breaks_line_before(len(words) - n)), 0)
    if not (head or tail):
        return None
    before: list[Gap] = ["none"] if head else []
    after: list[Gap] = ["none"] if tail else []
    return Pattern.of([part for part in (words[:head], words[len(words) - tail :]) if part], [*before, "text", *after])

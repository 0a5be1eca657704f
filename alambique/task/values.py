"""Draw a replacement for a value that an answer copies: another of its kind, or one that is made up.

Where a kind's values seldom repeat, as with names, some are made up from pieces of others, since the next value will be
new too. Where no kind's words are ever new, most are made up, or a student could look every value up and never copy.
"""

import random
import re
import string
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence

MADE_UP = 0.5  # This share of replacements is made up, in a field whose values never repeat.
MADE_UP_IF_ALL_REPEAT = 0.9
ENOUGH_NEW_WORDS = 0.1  # If this share of the values' words occurs once, the rows teach copying by themselves.
KEPT_WORDS = 0.3
ODD_LETTERS = 0.4
LONGER = 0.25  # A made-up phrase gains a word of any field this often, since new values come in new lengths too.
LETTERS = re.compile(r"[^\W\d_]+")


class Values:
    def __init__(self, by_kind: Mapping[Hashable, Sequence[str]], prompts: Iterable[str]) -> None:
        self._values = by_kind
        self._value_words = words = [word for values in by_kind.values() for value in values for word in value.split()]
        self.new_words = _novelty(words)
        least = MADE_UP_IF_ALL_REPEAT * max(0.0, 1 - self.new_words / ENOUGH_NEW_WORDS)
        self._made_up = {kind: max(MADE_UP * _novelty(values), least) for kind, values in by_kind.items()}
        self._phrases = {kind for kind, values in by_kind.items() if any(" " in value for value in values)}
        self._words = sorted({word for prompt in prompts for word in LETTERS.findall(prompt.lower())} | {"a"})
        self._letters = sorted({*"".join(self._words), *string.ascii_lowercase})

    def replacement(self, kind: Hashable, draw: random.Random, may_make_up: bool) -> str:
        values = self._values[kind]
        value = _pick(values, draw)
        if not may_make_up or draw.random() >= self._made_up[kind]:
            return value
        words = value.split()
        while kind in self._phrases and draw.random() < LONGER:
            words.insert(1 + int(draw.random() * len(words)), _pick(self._value_words, draw))
        return " ".join(self._new_word(word, _pick(_pick(values, draw).split(), draw), draw) for word in words)

    def _new_word(self, word: str, other: str, draw: random.Random) -> str:
        """Return `word`, or `other`, or a word like neither that has the case of `word`. Digits are drawn anew."""
        if any(letter.isdigit() for letter in word):
            return "".join(_pick(string.digits, draw) if letter.isdigit() else letter for letter in word)
        choice = draw.random()
        if len(word) < 3 or choice < KEPT_WORDS:
            return word if min(len(word), len(other)) < 3 or choice < KEPT_WORDS / 2 else other
        start, end = _pick(self._words, draw), word.lower()
        new = start[: 1 + int(draw.random() * min(len(start), 5))] + end[1 + int(draw.random() * (len(end) - 1)) :]
        if draw.random() < ODD_LETTERS:  # Every letter must come up, or its token would never be learned.
            place = int(draw.random() ** 2 * len(new))
            new = new[:place] + _pick(self._letters, draw) + new[place + 1 :]
        return new.upper() if word.isupper() else new.capitalize() if word[0].isupper() else new


def _novelty(items: Sequence[str]) -> float:
    """Return the share of items that were seen once, which estimates how often the next one is new (Good-Turing)."""
    return sum(count == 1 for count in Counter(items).values()) / (len(items) + 10)


def _pick(items: Sequence[str], draw: random.Random) -> str:
    # Python promises the same numbers in every version from `random` alone, and not from `choice`.
    return items[int(draw.random() * len(items))]

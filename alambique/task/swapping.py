"""Swap the values that a JSON answer copies from its prompt, so that a student learns to copy and not to recall.

A value is replaced, in the prompt and the answer alike, by another of the same field. Where a field's values seldom
repeat, as with names, some replacements are made up from pieces of others, since the next value will be new too. Where
no field's words are ever new, most replacements are made up, or a student could look every value up and never copy.
A value that another field follows from is replaced only by one that keeps that field right, if any is known.
"""

import json
import random
import re
import string
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from alambique.task.dependence import Case, Dependence
from alambique.task.fields import Fields, Leaf, Path, leaves, places

Pair = tuple[str, str]
MADE_UP = 0.5  # This share of replacements is made up, in a field whose values never repeat.
MADE_UP_IF_ALL_REPEAT = 0.9
ENOUGH_NEW_WORDS = 0.1  # If this share of the values' words occurs once, the rows teach copying by themselves.
KEPT_WORDS = 0.3
ODD_LETTERS = 0.4
LONGER = 0.25  # A made-up phrase gains a word of any field this often, since new values come in new lengths too.
LETTERS = re.compile(r"[^\W\d_]+")


@dataclass(frozen=True)
class _Slot:
    path: Path
    categories: tuple[object, ...]  # These stand around it in the answer.
    case: Case
    in_answer: list[tuple[int, int]]
    tied: tuple[object, ...] = ()  # These other fields follow from the value, so its replacement must share them.

    @property
    def kind(self) -> tuple[object, ...]:
        """Return what two values must share to be swapped."""
        return self.path, self.categories, self.tied


class Swapper:
    def __init__(self, pairs: Sequence[Pair], rate: float) -> None:
        self._pairs, self._rate = pairs, rate
        self._slots = _safe_slots(pairs)
        self._values: defaultdict[tuple[object, ...], list[str]] = defaultdict(list)
        for slot in (slot for slots in self._slots for slot in slots):
            self._values[slot.kind].append(slot.case.value)
        words = [word for values in self._values.values() for value in values for word in value.split()]
        least = MADE_UP_IF_ALL_REPEAT * max(0.0, 1 - _novelty(words) / ENOUGH_NEW_WORDS)
        self._made_up = {kind: max(MADE_UP * _novelty(values), least) for kind, values in self._values.items()}
        self._phrases = {kind for kind, values in self._values.items() if any(" " in value for value in values)}
        self._value_words = words
        self._words = sorted({word for prompt, _ in pairs for word in LETTERS.findall(prompt.lower())} | {"a"})
        self._letters = sorted({*"".join(self._words), *string.ascii_lowercase})

    def vary(self, index: int, draw: random.Random) -> Pair:
        """Return the pair at `index`, with each copied value replaced at the swapper's rate."""
        prompt, answer = self._pairs[index]
        new = [(slot, self._replacement(slot, draw)) for slot in self._slots[index] if draw.random() < self._rate]
        for slot, value in sorted(new, key=lambda each: -each[0].case.start):
            prompt = prompt[: slot.case.start] + value + prompt[slot.case.start + len(slot.case.value) :]
        escapes = answer.isascii() and "\\u" in answer
        for (start, stop), value in sorted(((span, v) for slot, v in new for span in slot.in_answer), reverse=True):
            answer = answer[:start] + json.dumps(value, ensure_ascii=escapes)[1:-1] + answer[stop:]
        return prompt, answer

    def _replacement(self, slot: _Slot, draw: random.Random) -> str:
        values = self._values[slot.kind]
        value = _pick(values, draw)
        if slot.tied or draw.random() >= self._made_up[slot.kind]:
            return value
        words = value.split()
        while slot.kind in self._phrases and draw.random() < LONGER:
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


def _safe_slots(pairs: Sequence[Pair]) -> list[list[_Slot]]:
    """Return each pair's values that can be swapped without making the rest of its answer wrong."""
    fields = Fields.learn(pairs)
    rows = [list(_slots(*pair, fields)) for pair in pairs]
    cases: defaultdict[Path, list[Case]] = defaultdict(list)
    for slot in chain.from_iterable(rows):
        cases[slot.path].append(slot.case)
    dependence = {path: Dependence(path, each) for path, each in cases.items()}
    seen = Counter(other for row in rows for other in {each for slot in row for each in slot.case.others.items()})

    def settled(slot: _Slot) -> Iterator[_Slot]:
        tied = dependence[slot.path].ties(slot.case)
        # Nothing can be learned about a value that only one row has.
        if tied is not None and all(seen[other] > 1 for other in slot.case.others.items()):
            yield replace(slot, tied=tied)

    return [[safe for slot in row for safe in settled(slot)] for row in rows]


def _slots(prompt: str, answer: str, fields: Fields) -> Iterator[_Slot]:
    """Yield the copied values that stand once in the prompt, apart from all others."""
    found = leaves(answer)
    by_value: defaultdict[str, list[Leaf]] = defaultdict(list)
    for leaf in found:
        if leaf.path in fields.copied and isinstance(leaf.value, str):
            by_value[leaf.value].append(leaf)
    offsets = {value: places(value, prompt) for value in by_value}
    spans = [(start, start + len(value)) for value, starts in offsets.items() for start in starts]
    copies = [leaf for value, same in by_value.items() if offsets[value] for leaf in same]
    # A list's item that has a copied value of its own says nothing about the values of the other items.
    items = {leaf.within[-1] for leaf in copies if "[]" in leaf.path[:-1]}
    rest = [leaf for leaf in found if leaf.path not in fields.copied or (leaf.value and not offsets.get(leaf.value))]
    for value, (leaf, *repeats) in by_value.items():
        if len(offsets[value]) != 1:
            continue
        (start,) = offsets[value]
        if sum(first < start + len(value) and start < stop for first, stop in spans) == 1:
            related = [other for other in rest if other.within[-1] in leaf.within or items.isdisjoint(other.within)]
            case = Case(prompt, start, value, _unspelt(related, f"{prompt[:start]}\0{prompt[start + len(value) :]}"))
            around = [c.value for c in found if c.path in fields.categories and c.within[-1] in leaf.within]
            yield _Slot(leaf.path, (*around,), case, [(each.start, each.stop) for each in (leaf, *repeats)])


def _unspelt(found: Sequence[Leaf], text: str) -> dict[Path, tuple[object, ...]]:
    """Return, by field, the values that do not stand in `text`."""
    values, folded = dict[Path, tuple[object, ...]](), text.casefold()
    for leaf in found:
        if not places(str(leaf.value).casefold(), folded):
            values[leaf.path] = (*values.get(leaf.path, ()), leaf.value)
    return values

"""Swap the values that a JSON answer copies from its prompt, so that a student learns to copy and not to recall.

A value is replaced in the prompt and the answer alike, by another of the same field or by a made-up one.
A value that another field follows from is replaced only by one that keeps that field right, if any is known.
"""

import json
import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from alambique.task.dependence import Case, Dependence
from alambique.task.fields import Fields, Leaf, Path, leaves, places
from alambique.task.values import Values

Pair = tuple[str, str]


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
        by_kind: defaultdict[Hashable, list[str]] = defaultdict(list)
        for slot in chain.from_iterable(self._slots):
            by_kind[slot.kind].append(slot.case.value)
        self._values = Values(by_kind, (prompt for prompt, _ in pairs))

    def vary(self, index: int, draw: random.Random) -> Pair:
        """Return the pair at `index`, with each copied value replaced at the swapper's rate."""
        prompt, answer = self._pairs[index]
        swapped = (slot for slot in self._slots[index] if draw.random() < self._rate)
        new = [(slot, self._values.replacement(slot.kind, draw, may_make_up=not slot.tied)) for slot in swapped]
        for slot, value in sorted(new, key=lambda each: -each[0].case.start):
            prompt = prompt[: slot.case.start] + value + prompt[slot.case.start + len(slot.case.value) :]
        escapes = answer.isascii() and "\\u" in answer
        for (start, stop), value in sorted(((span, v) for slot, v in new for span in slot.in_answer), reverse=True):
            answer = answer[:start] + json.dumps(value, ensure_ascii=escapes)[1:-1] + answer[stop:]
        return prompt, answer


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

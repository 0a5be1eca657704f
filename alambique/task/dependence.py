"""Find the fields of an answer that follow from a copied value, as a login does from a name, or a state from a city.

Swapping such a value alone would teach a wrong answer. No rule can list the ways to derive a field, so a value counts
as free only if the rest of its prompt accounts for every other field. Where the rows leave a doubt, it is not free.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from alambique.task.fields import Path

SAMPLED_CASES = 2000
MOST_ERRORS_LEFT = 0.6  # The rest of a prompt accounts for a field if it leaves this share of a blind guess's errors.
MOST_GAIN = 0.15  # It does not if seeing the value puts this share of the rows right as well.
# In [{"type": "city", "text": "Natal"}], the type names the value's field, and so the value always tells much of it.
MOST_TAG_ERRORS_LEFT = 0.8
RARE_FLAG = 0.02  # A field that is rarer than this binds only the rows that have it.
CONSISTENT = 0.9  # A value decides a field if this share of its repeats agree on it.
WORD = re.compile(r"\w+")


class Link(Enum):
    NONE = auto()  # Any value leaves the other field right.
    DECIDES = auto()  # Only a value that was seen with the same other field does.
    UNKNOWN = auto()  # No other value is known to.


@dataclass(frozen=True)
class Case:
    """One copied value in its prompt, with the values of the answer that the rest of the prompt does not spell."""

    prompt: str
    start: int
    value: str
    others: Mapping[Path, Hashable]

    def clues(self) -> list[str]:
        """Return the words around the value. Its two neighbours count once more, since they tell its role."""
        before = WORD.findall(self.prompt[: self.start].lower())
        after = WORD.findall(self.prompt[self.start + len(self.value) :].lower())
        return list(dict.fromkeys(["", *before, *after, "<" + "".join(before[-1:]), ">" + "".join(after[:1])]))

    def own_clues(self) -> list[str]:
        value = self.value.lower()
        return list(
            dict.fromkeys(f"={each}" for each in (value, f"^{value[0]}", f"{value[-1]}$", *WORD.findall(value)))
        )


class Dependence:
    """Holds how the other fields hang on one copied `field`, as all its `cases` show."""

    def __init__(self, field: Path, cases: Sequence[Case]) -> None:
        beside: defaultdict[Path, list[Case]] = defaultdict(list)
        for case in cases:
            for path in case.others:
                beside[path].append(case)
        self._links: dict[Path, Link] = {}
        self._flags: list[Path] = []  # These fields have a single value, and so say something by being absent too.
        for path, present in beside.items():
            is_flag = len({case.others[path] for case in present}) == 1
            telling, is_tag = cases if is_flag else present, path[:-1] == field[:-1] and path[-2:-1] == ("[]",)
            self._links[path] = _link(telling[:: 1 + len(telling) // SAMPLED_CASES], path, is_tag)
            self._flags += [path] if is_flag and len(present) > max(1, RARE_FLAG * len(cases)) else []

    def ties(self, case: Case) -> tuple[Hashable, ...] | None:
        """Return the other fields that a replacement must have been seen with, or None if no replacement is safe."""
        others = {**dict.fromkeys(self._flags), **case.others}
        if any(self._links[path] is Link.UNKNOWN for path in others):
            return None
        return tuple((path, value) for path, value in others.items() if self._links[path] is Link.DECIDES)


def _link(cases: Sequence[Case], path: Path, is_tag: bool) -> Link:
    targets, around = [case.others.get(path) for case in cases], [case.clues() for case in cases]
    blind, without = _errors([[""]] * len(cases), targets), _errors(around, targets)
    if is_tag and without <= MOST_TAG_ERRORS_LEFT * blind:
        return Link.NONE
    with_value = _errors([clues + case.own_clues() for clues, case in zip(around, cases, strict=True)], targets)
    if without <= MOST_ERRORS_LEFT * blind and without - with_value <= MOST_GAIN * len(cases):
        return Link.NONE
    first: dict[str, Hashable] = {}
    repeats = len(cases) - len({case.value for case in cases})
    clashes = sum(first.setdefault(case.value, target) != target for case, target in zip(cases, targets, strict=True))
    return Link.DECIDES if clashes < (1 - CONSISTENT) * repeats else Link.UNKNOWN


def _errors(clues: Sequence[Sequence[str]], targets: Sequence[Hashable]) -> int:
    """Count the targets that a row's most telling clue gets wrong, when clues are learned from all the other rows."""
    seen: defaultdict[str, Counter[Hashable]] = defaultdict(Counter)
    for row, target in zip(clues, targets, strict=True):
        for clue in row:
            seen[clue][target] += 1
    # Leaving one row out can only change the order of a clue's two likeliest targets.
    likeliest = {clue: (counts.total(), counts.most_common(2)) for clue, counts in seen.items()}
    errors = 0
    for row, target in zip(clues, targets, strict=True):
        guesses = (
            ((count - (guess == target)) / (total + 1), guess != target)
            for total, top in map(likeliest.__getitem__, row)
            for guess, count in top
        )
        share, wrong = max(guesses)
        errors += wrong or not share
    return errors

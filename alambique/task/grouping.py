"""Sort the calls of a log into tasks, by their tools, system prompt and template.

Prompts that differ in a name are one task. Prompts that differ in an instruction are two.
"""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, pvariance

from alambique.task.calls import Asked
from alambique.task.patterns import NAME_WORDS, Gap, Pattern, Tokens, align, is_name

SHARED_WORDS = 0.6  # Prompts that share less of their words are not compared further.
REPEATED = 5  # A text that comes this often was written for the task, and not for one request.
FEW_VALUES = 5
ROWS_TO_COMPARE = 30
NEARLY_ALL = 0.9
OPENING = re.compile(
    r"((?:[^\s:]+ +){2,30}[^\s:]+)(?: *:|(?<=\.) *\n)"
)  # This is an instruction before the user's text.

Call = tuple[Asked, str | None]


@dataclass(frozen=True)
class Group:
    calls: list[Call]
    system: Pattern | None


def group_by_task(calls: Sequence[Call]) -> list[Group]:
    """Return the tasks, the largest first."""
    tokens = {text: Tokens(text) for text in {asked.system for asked, _ in calls}}
    groups = [
        Group(own, group.system)
        for same_tools in _by(calls, lambda call: (call[0].tools, call[0].schema, bool(call[0].system)))
        for similar in _similar(same_tools, tokens)
        for group in _by_instruction(similar, tokens)
        for own in _by_template(group.calls)
    ]
    return sorted(groups, key=lambda group: -len(group.calls))


def _by(calls: Sequence[Call], key: Callable[[Call], Hashable]) -> list[list[Call]]:
    groups = defaultdict(list)
    for call in calls:
        groups[key(call)].append(call)
    return list(groups.values())


def _similar(calls: list[Call], tokens: dict[str, Tokens]) -> list[list[Call]]:
    clusters: list[tuple[set[str], list[Call]]] = []
    for same in _by(calls, lambda call: call[0].system):
        words = set(tokens[same[0][0].system].words)
        alike = (own for known, own in clusters if len(words & known) >= SHARED_WORDS * max(len(words), len(known)))
        if (home := next(alike, None)) is None:
            clusters.append((words, home := []))
        home += same
    return [own for _, own in clusters]


def _by_instruction(calls: list[Call], tokens: dict[str, Tokens]) -> Iterator[Group]:
    if not calls[0][0].system:
        yield Group(calls, None)
        return
    prompts = list(dict.fromkeys(asked.system for asked, _ in calls))
    pattern = align([tokens[prompt] for prompt in prompts])
    filled = {prompt: pattern.fill(tokens[prompt]) or [prompt] * len(pattern.gaps) for prompt in prompts}
    gaps = []
    for index in range(len(pattern.gaps)):
        values = {prompt: filled[prompt][index] for prompt in prompts}
        if (gap := _kind_of_gap(calls, values)) is None:
            for value in dict.fromkeys(values.values()):
                yield from _by_instruction([call for call in calls if values[call[0].system] == value], tokens)
            return
        gaps.append(gap)
    yield Group(calls, Pattern(pattern.parts, tuple(gaps)))


def _kind_of_gap(calls: list[Call], values: dict[str, str]) -> Gap | None:
    """Return what the values of a gap are, or None if each stands for another task."""
    distinct = Counter(values[asked.system] for asked, _ in calls)
    if len(distinct) == 1:
        return "text" if any(distinct) else "none"
    few, repeated = len(distinct) <= FEW_VALUES, len(calls) >= REPEATED * len(distinct)
    if few and max(distinct.values()) >= NEARLY_ALL * len(calls):
        return None  # The other values are too rare to show whether they change the answer.
    any_word = not few or min(distinct.values()) >= ROWS_TO_COMPARE
    names = sum(is_name(value) or (any_word and len(value.split()) == 1) for value in distinct)
    if names < NEARLY_ALL * len(distinct):
        return None if repeated and (few or any(len(value.split()) > NAME_WORDS for value in distinct)) else "text"
    rows = [(values[asked.system], asked.turns[-1]["content"], answer or "") for asked, answer in calls]
    copied = sum(len(value) > 2 and value in answer and value not in text for value, text, answer in rows)
    if copied >= len(rows) / 20:
        return "text"
    if _answers_depend([(value, answer) for value, _, answer in rows]):
        return None if few else "text"
    return "name"


def _answers_depend(rows: list[tuple[str, str]]) -> bool:
    """Say whether two answers are clearly more alike when their prompts hold the same value, such as a language."""
    worded = [(value, set(re.findall(r"\w+", answer))) for value, answer in rows]
    random.Random(0).shuffle(worded)

    def overlaps(pairs: list[tuple[str, set[str]]], same: bool) -> list[float]:
        return [len(a & b) / (len(a | b) or 1) for (one, a), (other, b) in pairwise(pairs) if (one == other) == same]

    within, across = overlaps(sorted(worded, key=lambda row: row[0]), True), overlaps(worded, False)
    if min(len(within), len(across)) < REPEATED:
        return False
    error = (pvariance(within) / len(within) + pvariance(across) / len(across)) ** 0.5
    return fmean(within) > max(fmean(across) + 4 * error, 1.25 * fmean(across))


def _by_template(calls: list[Call]) -> list[list[Call]]:
    """Part the calls by the instruction that opens the user's message, if nearly all have one that others share."""

    def opening(call: Call) -> tuple[str, ...]:
        found = OPENING.match(call[0].turns[-1]["content"])
        return tuple(Tokens(found[1]).words) if found else ()

    groups = _by(calls, opening)
    templated = [group for group in groups if len(group) >= REPEATED and opening(group[0])]
    # Where each opening has a single answer, it is what the student should read.
    varied = any(len({answer for _, answer in group}) > 1 for group in templated)
    return groups if varied and sum(map(len, templated)) >= NEARLY_ALL * len(calls) else [calls]

"""Turn an answer into what a field student learns: a tag for each word, and the right values of each head."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from alambique.fields.edits import edit_spans
from alambique.fields.locating import Place, Text
from alambique.runtime.plan import COPY, MISSING, Guide, Node, Plan
from alambique.runtime.question import Echoes, question_keys
from alambique.runtime.spelling import Spelling
from alambique.runtime.words import word_keys

ABSENT = object()  # This stands for a key that an object lacks.
FEWEST_FOR_ALWAYS = 10

Path = tuple[str, ...]


@dataclass(frozen=True)
class Target:
    tags: np.ndarray  # [words]
    labels: dict[int, list[int]]  # By head, these are the right values. A head that is left out is not trained.


@dataclass(frozen=True)
class Row:
    text: Text
    keys: np.ndarray  # [words, features]
    target: Target

    @staticmethod
    def of(plan: Plan, text: Text, target: Target) -> "Row":
        keys = word_keys(text.text, text.words)
        return Row(text, np.hstack([keys, question_keys(text.text, text.words, plan.question)]), target)


def taught_heads(plan: Plan, target: Target) -> list[int]:
    """Return the heads that a row has a value for, apart from those that the guide settles."""
    guide, labels = plan.guide, target.labels
    settled = guide.never[labels[guide.head][0]] if guide and guide.head in labels else ()
    return [head for head in labels if head not in settled]


def is_empty(value: Any) -> bool:
    return value is ABSENT or value is None or (isinstance(value, str | list | dict) and not value)


def label_text(value: Any) -> str:
    return MISSING if value is ABSENT else json.dumps(value, ensure_ascii=False)


def as_items(value: Any) -> list[Any]:
    return [] if is_empty(value) else value if isinstance(value, list) else [value]


def flat_item(item: Any, path: Path = ()) -> dict[Path, Any]:
    if not (isinstance(item, dict) and item):
        return {path: item}
    return {inner: leaf for key, value in item.items() for inner, leaf in flat_item(value, (*path, key)).items()}


def spans_of_item(text: Text, item: Mapping[Path, Any], spellings: Mapping[Path, Spelling]) -> dict[Path, list[Place]]:
    found = {path: text.locate(item[path], spelling) for path, spelling in spellings.items() if path in item}
    return {path: places for path, places in found.items() if places}


def opening(item: Mapping[Path, Any], paths: Sequence[Path], spellings: Mapping[Path, Spelling]) -> tuple[str, ...]:
    """Return the part of an item that no span gives."""
    return tuple(COPY if path in spellings else label_text(item.get(path, ABSENT)) for path in paths)


@dataclass(frozen=True)
class _Claim:
    """A value that stands at one or more of `places`."""

    tag: int
    places: list[Place]
    everywhere: bool = False  # Each mention of a single value is that value, but a list names each of its own.


class Aligner:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._indexes = [{value: index for index, value in enumerate(head.values)} for head in plan.heads]
        self._openers: dict[int, tuple[list[Path], dict[Path, Spelling], dict[Any, int]]] = {}

    def target(self, text: Text, answer: Any, offsets: Sequence[tuple[str, int, int]] = ()) -> Target:
        """Return the target. Where the row gives `offsets`, a value that occurs twice is taken to stand there."""
        self._text, self._claims, self._labels = text, list[_Claim](), dict[int, list[int]]()
        self._walk(self._plan.root, answer)
        given = {(field, text.place(start, end)) for field, start, end in offsets}
        tags = np.zeros(len(text.words), np.int64)

        def mark(tag: int, places: list[Place], most: int) -> None:
            marked = [place for place in places if (self._plan.tags[tag].field, place) in given]
            for first, stop in marked or places:
                if most and not tags[first:stop].any():
                    tags[first], tags[first + 1 : stop], most = 2 * tag + 1, 2 * tag + 2, most - 1

        # Long values go first, since a short one often occurs inside them too.
        for claim in sorted(
            self._claims, key=lambda claim: (claim.places[0][0] - claim.places[0][1], len(claim.places))
        ):
            mark(claim.tag, claim.places, 1)
        for claim in self._claims:
            mark(claim.tag, claim.places, len(claim.places) * claim.everywhere)
        return Target(tags, self._labels)

    def _label(self, head: int, labels: Sequence[str]) -> None:
        found = [self._indexes[head][label] for label in labels if label in self._indexes[head]]
        if found or self._plan.heads[head].several:
            self._labels[head] = found

    def _walk(self, node: Node, value: Any) -> None:
        if node.kind == "object":
            if node.head is not None:
                self._labels[node.head] = [int(isinstance(value, dict))]
            for key, inner in node.keys.items():
                self._walk(inner, value.get(key, ABSENT) if isinstance(value, dict) else ABSENT)
        elif node.kind == "list":
            self._list(node, as_items(value))
        elif node.kind == "edit":
            self._claims += [_Claim(tag, [place]) for tag, place in edit_spans(self._text, value, self._plan.tags)]
        elif is_empty(value):
            self._labels |= {} if node.head is None or node.empty is None else {node.head: [0]}
        else:
            places = self._text.locate(value, self._plan.tags[node.tags[0]].spelling) if node.tags else []
            if side := self._plan.question:  # Only one mention answers the question.
                places = sorted(places, key=Echoes(self._text.text, self._text.words, side).nearness, reverse=True)
            self._claims += [_Claim(node.tags[0], places, everywhere=not side)] if places else []
            if node.head is not None:
                self._label(node.head, [label_text(value), *([COPY] if places else [])])

    def _list(self, node: Node, items: list[Any]) -> None:
        paths, spellings, tags = self._item_tags(node)
        unplaced, reached = [], 0
        for item in items:
            flat = flat_item(item)
            if not (found := spans_of_item(self._text, flat, spellings)):
                unplaced.append(label_text(item))
                continue
            # Items mostly come in the order of the text, and an item's values stand close together.
            found = {path: sorted(places, key=lambda place: place[0] < reached) for path, places in found.items()}
            anchor = min(found.values(), key=len)[0]
            if len(found) > 1:
                found = {
                    path: sorted(places, key=lambda place: (place[0] < reached, abs(place[0] - anchor[0])))
                    for path, places in found.items()
                }
            first, reached = min(found, key=lambda path: found[path][0]), max(each[0][1] for each in found.values())
            for path, places in found.items():
                if (tag := tags.get((path, opening(flat, paths, spellings) if path == first else None))) is not None:
                    self._claims.append(_Claim(tag, places))
        if node.head is not None:
            self._label(node.head, unplaced)

    def _item_tags(self, node: Node) -> tuple[list[Path], dict[Path, Spelling], dict[Any, int]]:
        if id(node) not in self._openers:
            tags = {index: self._plan.tags[index] for index in node.tags}
            paths = [tuple(path) for path, _ in next((tag.opens for tag in tags.values() if tag.opens), [])]
            spellings = {tuple(tag.path): tag.spelling for tag in tags.values()}
            indexes = {
                (
                    tuple(tag.path),
                    tag.opens and tuple(COPY if tuple(p) in spellings else v for p, v in tag.opens),
                ): index
                for index, tag in tags.items()
            }
            self._openers[id(node)] = paths, spellings, indexes
        return self._openers[id(node)]


def with_guide(plan: Plan, targets: Sequence[Target]) -> Plan:
    """Return the plan with a guide, if one label of the answer tells which other fields it has."""
    nodes = [node for node in plan.root.keys.values() if node.kind == "value" and not node.tags]
    guides = [_guide(plan, targets, node.head) for node in nodes if node.head is not None]

    def ruled_out(guide: Guide) -> int:
        by_label = zip(guide.rows, guide.tags, guide.never, strict=True)
        return sum(rows * (len(plan.tags) - len(tags) + len(never)) for rows, tags, never in by_label)

    best = max(guides, key=ruled_out, default=None)
    return replace(plan, guide=best) if best and ruled_out(best) >= len(targets) / 2 else plan


def _guide(plan: Plan, targets: Sequence[Target], head: int) -> Guide:
    optional = [index for index, other in enumerate(plan.heads) if other.optional and index != head]
    labels = range(len(plan.heads[head].values))
    rows, seen, filled = [0 for _ in labels], [set[int]() for _ in labels], [Counter[int]() for _ in labels]
    for target in targets:
        for label in target.labels.get(head, ()):
            rows[label] += 1
            seen[label].update((target.tags[target.tags % 2 == 1] // 2).tolist())
            filled[label].update(other for other in optional if target.labels.get(other) != [0])
    never = [[other for other in optional if not counts[other]] for counts in filled]
    always = [
        [other for other in optional if counts[other] == count >= FEWEST_FOR_ALWAYS]
        for counts, count in zip(filled, rows, strict=True)
    ]
    return Guide(head, [sorted(tags) for tags in seen], never, always, rows)

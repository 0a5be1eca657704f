"""Work out from the rows how each field of the answer is made: from a span of the input, from labels, or from both."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from alambique.fields.edits import learn_edits
from alambique.fields.locating import Text, best_spelling
from alambique.fields.targets import ABSENT, as_items, flat_item, is_empty, label_text, opening, spans_of_item
from alambique.runtime.plan import COPY, MISSING, LabelHead, Node, Plan, Tag
from alambique.runtime.spelling import Spelling
from alambique.task.schemas import key_order

ALWAYS_A_SPAN, SOMETIMES_A_SPAN = 0.97, 0.25  # These shares of a field's values stand in the input.
FEW_LABELS = 12  # A field with so few values, each seen often, is a label even where the input spells it.
MAX_KEYS, MAX_LABELS, MAX_TAGS, MAX_OPENINGS = 300, 5000, 400, 200
LOCATED_ROWS = 20_000

Column = list[tuple[Text, Any]]  # These are the inputs, each with its answer's value at one place.


def learn_plan(rows: Column, kind: str) -> Plan:
    """Return the plan for answers of this `kind`: label, json or text."""
    planner = _Planner()
    if kind == "label" and not any(isinstance(value, list) for _, value in rows):
        root = planner.value(rows, "label", may_point=False)
    elif kind == "text" and best_spelling([row for row in rows if row[1]])[1] < 0.7 and (tags := learn_edits(rows)):
        planner.tags += tags
        capital = sum(value[:1] == value[:1].upper() for _, value in rows) > 0.9 * len(rows)
        root = Node("edit", tags=list(range(len(tags))), habits=["capital"] * capital)
    else:
        root = planner.node(rows, "", may_point=kind != "label")
    return Plan(root, planner.tags, planner.heads)


class _Planner:
    def __init__(self) -> None:
        self.tags: list[Tag] = []
        self.heads: list[LabelHead] = []

    def node(self, column: Column, name: str, may_point: bool = True) -> Node:
        filled = [value for _, value in column if not is_empty(value)]
        objects, lists = (sum(isinstance(value, kind) for value in filled) for kind in (dict, list))
        if lists > 0.02 * len(filled):
            return self.items(column, name, may_point)
        if objects > len(filled) / 2:
            return self.object(column, name)
        return self.value(column, name or "answer", may_point)

    def _head(self, name: str, values: list[str], several: bool = False, optional: bool = False) -> int:
        self.heads.append(LabelHead(name, values, several, optional))
        return len(self.heads) - 1

    def _tag(self, tag: Tag) -> list[int]:
        if len(self.tags) == MAX_TAGS:
            return []
        self.tags.append(tag)
        return [len(self.tags) - 1]

    def object(self, column: Column, name: str) -> Node:
        objects = [(text, value) for text, value in column if isinstance(value, dict)]
        empty = _usual_empty([row for row in column if not isinstance(row[1], dict)])
        head = None if empty is None else self._head(name or "answer", [empty, COPY], optional=True)
        keys = {
            key: self.node([(text, value.get(key, ABSENT)) for text, value in objects], f"{name}.{key}".lstrip("."))
            for key in _commonest_keys([tuple(value) for _, value in objects])
        }
        return Node("object", keys, head=head, empty=empty)

    def value(self, column: Column, name: str, may_point: bool) -> Node:
        filled, empty = [row for row in column if not is_empty(row[1])], _usual_empty(column)
        counts = Counter(label_text(value) for _, value in filled)
        spelling, share = best_spelling(filled) if may_point and filled else (Spelling(), 0.0)
        closed = len(counts) <= FEW_LABELS and min(counts.values(), default=0) >= 10 and spelling.kind != "number"
        points = share >= (ALWAYS_A_SPAN if closed else SOMETIMES_A_SPAN)
        tags = self._tag(Tag(name, spelling)) if points else []
        if tags and share >= ALWAYS_A_SPAN:
            return Node("value", tags=tags, empty=empty)
        labels = _labels(counts, 2 if tags or may_point else 1)
        if tags and not labels:
            return Node("value", tags=tags, empty=empty)
        values = [*([] if empty is None else [empty]), *labels, *([COPY] if tags else [])]
        values = values or ['""' if all(isinstance(value, str) for _, value in filled) else "null"]
        return Node("value", tags=tags, head=self._head(name, values, optional=empty is not None), empty=empty)

    def items(self, column: Column, name: str, may_point: bool) -> Node:
        lists = [(text, as_items(value)) for text, value in column]
        sample = [(text, flat_item(item)) for text, items in lists[:LOCATED_ROWS] for item in items]
        paths = _commonest_keys([tuple(item) for _, item in sample])
        spellings: dict[tuple[str, ...], Spelling] = {}
        for path in paths if may_point else ():
            spelling, share = best_spelling(
                [(text, item[path]) for text, item in sample if not is_empty(item.get(path))]
            )
            spellings |= {path: spelling} if share >= 0.5 else {}
        tags = self._item_tags(sample, paths, spellings, name)
        unplaced = Counter(
            label_text(item)
            for text, items in lists
            for item in items
            if not (tags and spans_of_item(text, flat_item(item), spellings))
        )
        labels = _labels(unplaced, 5 if tags else 2 if may_point else 1)
        head = self._head(name or "labels", labels, several=True) if labels else None
        return Node("list", tags=tags, head=head, empty=_usual_empty(column), habits=_habits(column))

    def _item_tags(
        self, items: Column, paths: list[tuple[str, ...]], spellings: dict[tuple[str, ...], Spelling], name: str
    ) -> list[int]:
        """Return a tag for each span that begins an item, by the item's labels, and one for each that follows."""
        begun, followers = Counter[tuple[tuple[str, ...], tuple[str, ...]]](), set()
        unspoken: defaultdict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
        for text, item in items:
            if placed := spans_of_item(text, item, spellings):
                first = min(placed, key=lambda path: placed[path][0])
                begun[first, opening(item, paths, spellings)] += 1
                followers |= placed.keys() - {first} | ({first} if len(placed) > 1 else set())
                for path in spellings.keys() - placed.keys():
                    unspoken[path][label_text(item.get(path, ABSENT))] += 1
        defaults = {path: counts.most_common(1)[0][0] for path, counts in unspoken.items()}
        tags = []
        for (first, labels), _ in begun.most_common(MAX_OPENINGS):
            values = [
                defaults.get(path, "null") if label == COPY else label
                for path, label in zip(paths, labels, strict=True)
            ]
            named = [json.loads(label) for label in labels if label not in (COPY, MISSING)]
            key = named if len(paths) == 2 and len(named) == 1 else first  # A pair is known by its name.
            template = [(list(path), value) for path, value in zip(paths, values, strict=True)]
            tags += self._tag(Tag(_field(name, key), spellings[first], list(first), template))
        for path in (path for path in paths if path in followers):
            tags += self._tag(Tag(_field(name, path), spellings[path], list(path)))
        return tags


def _labels(counts: Counter[str], fewest: int) -> list[str]:
    """Return the values that were seen often enough. A rarer one would only put a user's text into the model."""
    return sorted(label for label, count in counts.most_common(MAX_LABELS) if count >= fewest)


def _field(name: str, path: Sequence[Any]) -> str:
    return ".".join(filter(None, [name, *map(str, path)])) or "answer"


def _usual_empty(column: Column) -> str | None:
    counts = Counter(label_text(value) for _, value in column if is_empty(value))
    return counts.most_common(1)[0][0] if counts else None


def _habits(column: Column) -> list[str]:
    longer = [value for _, value in column if isinstance(value, list) and len(value) > 1]
    singles = [isinstance(value, list) for _, value in column if len(as_items(value)) == 1]
    repeated = [
        text for text, value in column if any(isinstance(i, str) and text.text.count(i) > 1 for i in as_items(value))
    ]
    habits = {
        "sorted": len(longer) >= 10 and all(value == sorted(value, key=str) for value in longer),
        "unique": len(repeated) >= 5 and all(len(set(map(label_text, value))) == len(value) for value in longer),
        "bare": sum(singles) < len(singles) / 2,
    }
    return [habit for habit, kept in habits.items() if kept]


def _commonest_keys(orders: Sequence[tuple[Any, ...]]) -> list[Any]:
    """Return the commonest keys, in an order that suits each object."""
    common = dict(Counter(key for order in orders for key in order).most_common(MAX_KEYS))
    return key_order([key for key in order if key in common] for order in dict.fromkeys(orders))

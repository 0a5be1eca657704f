"""Describe how an answer is made from spans of the input and from labels. config.json stores this as "plan".

Labels and defaults are JSON text, so that `1`, `"1"` and `true` stay apart. Two more texts, which are no JSON, say
that a key is left out and that a value is to be read from a span.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from alambique.runtime.spelling import Spelling

MISSING, COPY = "", "<copy>"
PLAIN = Spelling()

Template = list[tuple[list[str], str]]  # It holds the path and the JSON text of each value in a list's item.


@dataclass(frozen=True)
class Tag:
    """One kind of span."""

    field: str
    spelling: Spelling = PLAIN
    path: Sequence[str] = ()  # In a list, the span fills this place of an item.
    opens: Template | None = None  # In a list, the span begins this item. In an edit, it has the replacement.


@dataclass(frozen=True)
class LabelHead:
    field: str
    values: list[str]
    several: bool = False
    optional: bool = False  # Its first value is the empty one.


@dataclass(frozen=True)
class Node:
    """One place in the answer: an object, a value, a list, or an edit of the input."""

    kind: str
    keys: dict[str, "Node"] = field(default_factory=dict)
    tags: list[int] = field(default_factory=list)
    head: int | None = None
    empty: str | None = None  # This stands here when nothing is found. It is None if something always is.
    habits: list[str] = field(default_factory=list)  # All rows keep to these: sorted, unique, bare or capital.


@dataclass(frozen=True)
class Guide:
    """Says which fields go with each label of one head, as a tool's arguments go with its name."""

    head: int
    tags: list[list[int]]  # By label, these kinds of span were seen with it.
    never: list[list[int]]  # By label, these heads always had their first value, which is the empty one.
    always: list[list[int]]  # By label, these heads never had.
    rows: list[int]


@dataclass(frozen=True)
class Plan:
    root: Node
    tags: list[Tag]
    heads: list[LabelHead]
    guide: Guide | None = None
    question: str = ""  # If the input is a passage with a question, that stands "first" or "last".

    @property
    def tag_count(self) -> int:
        return 1 + 2 * len(self.tags)

    @property
    def head_slices(self) -> list[slice]:
        """Return where each head's values lie among all the logits."""
        slices, start = [], 0
        for head in self.heads:
            slices.append(slice(start, start := start + len(head.values)))
        return slices

    @property
    def labels(self) -> list[str]:
        """Return the labels, if the whole answer is one of them."""
        is_label = self.root.kind == "value" and not self.tags
        values = [json.loads(value) for value in self.heads[0].values] if is_label else []
        return values if all(isinstance(value, str) for value in values) else []

    @staticmethod
    def of(stored: dict[str, Any]) -> "Plan":
        def node(each: dict[str, Any]) -> Node:
            return replace(Node(**each), keys={key: node(inner) for key, inner in each["keys"].items()})

        tags = [Tag(**tag | {"spelling": Spelling(**tag["spelling"])}) for tag in stored["tags"]]
        heads = [LabelHead(**head) for head in stored["heads"]]
        guide = stored["guide"] and Guide(**stored["guide"])
        return Plan(node(stored["root"]), tags, heads, guide, stored.get("question", ""))

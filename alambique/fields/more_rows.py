"""Make more rows for a field student to learn from: swapped values, the labels' names, and a teacher's view."""

import random
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from alambique.fields.locating import Text
from alambique.fields.losses import Losses, Wanted
from alambique.fields.targets import Row, Target
from alambique.runtime.chain import Chain, spans_in
from alambique.runtime.plan import Node, Plan
from alambique.runtime.student import FieldStudent
from alambique.task.values import Values

SWAPPED_SHARE = 0.7
FEW_NEW_WORDS = 0.02  # Under this share of words that occur once, the values are a closed list.
FEW_ROWS_A_LABEL, NAME_COPIES = 30, 2
_NAME_WORD = re.compile(r"[^\W\d_][^\W\d_A-Z]+|[A-Z]+(?![a-z])")


def _free_tags(node: Node) -> set[int]:
    """Return the kinds of span that can change without changing any label."""
    own = node.tags if node.kind == "list" or (node.kind == "value" and node.head is None) else []
    return set(own).union(*map(_free_tags, node.keys.values()))


def is_swappable(plan: Plan) -> bool:
    """Say whether over two thirds of the kinds of span can be swapped. With fewer, new rows are nearly copies."""
    return 3 * len(_free_tags(plan.root)) > 2 * len(plan.tags) and not plan.question


class Swaps:
    """Makes rows in which spans are replaced by others of their kind."""

    def __init__(self, plan: Plan, rows: Sequence[Row]) -> None:
        self._plan, self._free = plan, set() if plan.question else _free_tags(plan.root)
        spanned = ((row, spans_in(row.target.tags.tolist())) for row in rows)
        self._rows = [(row, spans) for row, spans in spanned if self._free & {span[0] for span in spans}]
        by_kind: defaultdict[Hashable, list[str]] = defaultdict(list)
        for row, spans in self._rows:
            for kind, first, stop in spans:
                by_kind[kind].append(row.text.span((first, stop)))
        self._values = Values(by_kind, (row.text.text for row, _ in self._rows))
        # A student could then look every value up, and the dev rows would not show that it fails on a new one.
        self.values_repeat = bool(self._rows) and self._values.new_words < FEW_NEW_WORDS

    def rows(self, count: int, seed: int) -> list[Row]:
        """Return up to `count` rows."""
        draw = random.Random(seed)
        chosen = draw.choices(self._rows, k=count) if self._rows else []
        return [made for row, spans in chosen if (made := self._swapped(row, spans, draw))]

    def _swapped(self, row: Row, spans: Sequence[tuple[int, int, int]], draw: random.Random) -> Row | None:
        written, at, places = "", 0, []
        for kind, first, stop in spans:
            value = row.text.span((first, stop))
            if kind in self._free and draw.random() < SWAPPED_SHARE:
                may_make_up = self.values_repeat and self._plan.tags[kind].spelling.kind not in ("number", "date")
                value = self._values.replacement(kind, draw, may_make_up)
            written += row.text.text[at : row.text.words[first][0]]
            places.append((kind, len(written), len(written) + len(value)))
            written, at = written + value, row.text.words[stop - 1][1]
        text = Text(written + row.text.text[at:])
        tags, found = np.zeros(len(text.words), np.int64), [text.place(start, end) for _, start, end in places]
        for (kind, _, _), place in zip(places, found, strict=True):
            if place:
                tags[place[0]], tags[place[0] + 1 : place[1]] = 2 * kind + 1, 2 * kind + 2
        return Row.of(self._plan, text, Target(tags, row.target.labels)) if all(found) else None


def name_rows(plan: Plan, answered: int) -> list[Row]:
    """Return each label's name as a row of that label, if there are few `answered` rows of each."""
    if answered >= FEW_ROWS_A_LABEL * len(plan.labels):
        return []
    names = {index: " ".join(_NAME_WORD.findall(label)).lower() for index, label in enumerate(plan.labels)}
    return NAME_COPIES * [untagged_row(plan, name, {0: [index]}) for index, name in names.items() if len(name) > 2]


def untagged_row(plan: Plan, written: str, labels: dict[int, list[int]]) -> Row:
    text = Text(written)
    return Row.of(plan, text, Target(np.zeros(len(text.words), np.int64), labels))


def taught(teacher: FieldStudent, losses: Losses, row: Row, own: Wanted | None, share: float) -> Wanted:
    """Return the teacher's probabilities for a row. Where it has a target of its `own`, they take this `share`."""
    _, scores, logits = teacher.scores(row.text.text)
    tags = Chain(scores[:, None], teacher.decoder.moves, np.array([len(scores)])).marginals()[:, 0]
    labels = losses.label_chances(logits[None])[0] if len(logits) else logits
    if own:
        tags = share * tags + (1 - share) * own.tag_chances(tags.shape[1])
        labels = share * labels + (1 - share) * own.labels
    return Wanted(tags.astype(np.float16), labels.astype(np.float16))

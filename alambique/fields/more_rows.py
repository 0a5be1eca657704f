"""Make more rows for a field student to learn from: rows with swapped values, and a teacher's view of any row."""

import random
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from alambique.fields.locating import Text
from alambique.fields.losses import Losses, Wanted
from alambique.fields.targets import Row, Target
from alambique.runtime.chain import Chain, spans_in
from alambique.runtime.plan import Node, Plan
from alambique.runtime.student import FieldStudent
from alambique.runtime.words import word_keys

SWAPPED_SHARE = 0.7


def _free_tags(node: Node) -> set[int]:
    """Return the kinds of span that can change without changing any label."""
    own = node.tags if node.kind == "list" or (node.kind == "value" and node.head is None) else []
    return set(own).union(*map(_free_tags, node.keys.values()))


def swapped_rows(plan: Plan, rows: Sequence[Row], count: int, seed: int) -> list[Row]:
    """Return up to `count` rows in which spans are replaced by others of their kind."""
    free, values, draw, made = _free_tags(plan.root), defaultdict(list), random.Random(seed), list[Row]()
    spanned = [
        (row, spans) for row in rows if (spans := spans_in(row.target.tags.tolist())) and free & {s[0] for s in spans}
    ]
    for row, spans in spanned:
        for kind, first, stop in spans:
            values[kind].append(row.text.span((first, stop)))
    for row, spans in draw.choices(spanned, k=count) if spanned else ():
        written, at, places = "", 0, []
        for kind, first, stop in spans:
            swaps = kind in free and draw.random() < SWAPPED_SHARE
            value = draw.choice(values[kind]) if swaps else row.text.span((first, stop))
            written += row.text.text[at : row.text.words[first][0]]
            places.append((kind, len(written), len(written) + len(value)))
            written, at = written + value, row.text.words[stop - 1][1]
        text = Text(written + row.text.text[at:])
        tags, found = np.zeros(len(text.words), np.int64), [text.place(start, end) for _, start, end in places]
        for (kind, _, _), place in zip(places, found, strict=True):
            if place:
                tags[place[0]], tags[place[0] + 1 : place[1]] = 2 * kind + 1, 2 * kind + 2
        if all(found):
            made.append(Row(text, word_keys(text.text, text.words), Target(tags, row.target.labels)))
    return made


def unanswered_row(written: str) -> Row:
    text = Text(written)
    return Row(text, word_keys(written, text.words), Target(np.zeros(len(text.words), np.int64), {}))


def taught(teacher: FieldStudent, losses: Losses, row: Row, own: Wanted | None, share: float) -> Wanted:
    """Return the teacher's probabilities for a row. Where it has a target of its `own`, they take this `share`."""
    _, scores, logits = teacher.scores(row.text.text)
    tags = Chain(scores[:, None], teacher.decoder.moves, np.array([len(scores)])).marginals()[:, 0]
    labels = losses.label_chances(logits[None])[0] if len(logits) else logits
    if own:
        tags = share * tags + (1 - share) * own.tag_chances(tags.shape[1])
        labels = share * labels + (1 - share) * own.labels
    return Wanted(tags.astype(np.float16), labels.astype(np.float16))

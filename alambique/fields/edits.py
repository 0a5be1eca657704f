"""Describe an answer that mostly copies its input as edits: spans to delete or replace, and phrases to insert."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher

from alambique.fields.locating import Place, Text
from alambique.runtime.plan import Tag

COPIED_SHARE = 0.6  # Edits are learned only if this share of the answers' words comes from the inputs.
MOST_PHRASES, FEWEST_USES = 30, 10
SAMPLE = 5000
LONGEST = 2000  # Aligning takes time by the square of the words.

Edit = tuple[str, bool]  # These are the phrase to write, and whether the span is kept after it.


def _edits(text: Text, answer: str) -> Iterator[tuple[Place, Edit]]:
    written = Text(answer)
    # Both are read backwards, so that of words said twice the later ones, which correct the earlier, are kept.
    ours, theirs = ([each.text[a:b].lower() for a, b in reversed(each.words)] for each in (text, written))
    if len(ours) > LONGEST:
        return
    for change, start, stop, low, high in SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes():
        first, end = len(ours) - stop, len(ours) - start
        phrase = written.span((len(theirs) - high, len(theirs) - low)) if high > low else ""
        if change == "insert" and first < len(ours):
            yield (first, first + 1), (phrase, True)
        elif change in ("delete", "replace"):
            yield (first, end), (phrase, False)


def learn_edits(rows: Sequence[tuple[Text, str]]) -> list[Tag]:
    """Return a tag for deleting and one for each common phrase, or nothing if the answers are not edits."""
    sample = rows[:: 1 + len(rows) // SAMPLE]
    edits = Counter(edit for text, answer in sample for _, edit in _edits(text, answer))
    added = sum(len(phrase) * count for (phrase, _), count in edits.items())
    if added > (1 - COPIED_SHARE) * sum(len(answer) for _, answer in sample):
        return []
    common = [edit for edit, count in edits.most_common(MOST_PHRASES) if count >= FEWEST_USES and edit[0]]
    return [
        Tag("insert" if kept else "replace" if phrase else "delete", opens=_template((phrase, kept)))
        for phrase, kept in [("", False), *common]
    ]


def _template(edit: Edit) -> list[tuple[list[str], str]]:
    return [(["write"], json.dumps(edit[0], ensure_ascii=False)), (["keep"], json.dumps(edit[1]))]


def edit_spans(text: Text, answer: str, tags: Sequence[Tag]) -> Iterator[tuple[int, Place]]:
    """Yield each edit's tag and place. A rare replacement is a deletion if it is the shorter, and else no edit."""
    known = {tuple(json.loads(value) for _, value in tag.opens or ()): index for index, tag in enumerate(tags)}
    for place, edit in _edits(text, answer):
        if edit in known:
            yield known[edit], place
        elif not edit[1] and len(text.span(place)) > 2 * len(edit[0]):
            yield 0, place

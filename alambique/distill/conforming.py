"""Spell fixes and a log's replies as the task's other answers are, and refuse those that have another shape."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from alambique.data.rows.labels import label_parts, match_label, same_label
from alambique.formatting import counted, first_few
from alambique.task.description import Task, describe_task, spelt
from alambique.task.example import Example
from alambique.task.fields import parse_structure

NEW_LABEL_ROWS = 3  # A big model's reply that is no known label is prose, unless it comes this often.

log = logging.getLogger(__name__)


def conformed(rows: Sequence[Example], known: Sequence[Example]) -> list[Example]:
    """Return `rows` in the form of the `known` ones. A teacher's reply that fits no such form is left out."""
    if not (rows and known):
        return list(rows)
    task = describe_task(known)
    labels = sorted({label for answer in {row.answer or "" for row in known} for label in _labels_in(task, answer)})
    spell = cache(lambda said, lenient: (match_label if lenient else same_label)(said, labels) or said)
    rows = [replace(row, answer=_respelt(task, row, spell)) for row in rows]
    uses = Counter(label for row in rows for label in set(_labels_in(task, row.answer or "")) - set(labels))
    kept, new = list[Example](), dict[str, None]()
    for row in rows:
        unknown = [label for label in _labels_in(task, row.answer or "") if label in uses]
        broken = task.kind == "json" and row.answer and parse_structure(row.answer) is None
        if broken and row.origin == "corrected":
            with row.row.blamed():
                raise ValueError(f"the fix {row.answer!r:.60} is not JSON, as the answers are. Edit a copy of one.")
        if row.origin != "teacher":
            new |= dict.fromkeys(unknown)
        elif broken or any(uses[label] < NEW_LABEL_ROWS for label in unknown):
            continue
        kept.append(row)
    if new:
        log.warning("These labels are new, so check their spelling: %s.", first_few([f"{n!r:.40}" for n in new]))
    if dropped := len(rows) - len(kept):
        log.warning("Left out %s whose reply has another form than the task's answers.", counted(dropped, "row"))
    return kept


def _labels_in(task: Task, answer: str) -> list[str]:
    if task.kind not in ("label", "labels") or not answer.strip():
        return []
    if isinstance(value := parse_structure(answer), list):
        return list(map(str, value))
    return label_parts(answer) if task.kind == "labels" else [answer.strip()]


def _respelt(task: Task, row: Example, spell: Callable[[str, bool], str]) -> str | None:
    if not row.answer:
        return None if row.answer is None else task.empty or ""
    labels = [spell(label, row.origin == "teacher") for label in _labels_in(task, row.answer)]
    if task.kind == "labels" or (task.kind == "label" and len(labels) != 1):
        return json.dumps(labels, ensure_ascii=False)
    return labels[0] if labels else spelt(task, row.answer)

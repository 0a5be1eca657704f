"""What every annotation format is read into, and how those records become rows that all commands understand.

A row gets a `label`, or a `completion` that is free text or an object. Spans give the object a list for each type, and
keep their offsets in `answer_spans`.
"""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from alambique.data.files.data_file import DataFile, row_error
from alambique.data.files.header import field_key
from alambique.data.files.pieces import place_of
from alambique.data.rows.columns import ANSWER, LABEL, SPANS
from alambique.data.rows.spans import Span, cuts_a_word, spans_answer
from alambique.formatting import counted

CUTTING_SHARE = 0.1

log = logging.getLogger(__name__)


@dataclass
class Annotation:
    """Holds one annotator's answer for one text."""

    fields: dict[str, Any]  # These are the input's columns. Spans point into `text`.
    choices: dict[str, list[str]] = field(default_factory=dict)  # These are the labels chosen for each question.
    spans: tuple[Span, ...] | None = None  # It is None where the format says nothing of spans.
    is_prose: bool = False  # The choices were typed, not picked.
    answered: bool = True
    task: Hashable = None  # Annotations of one task have the same value here, unless it is None.


Reader = Callable[[Any], list[Annotation]]  # It reads one record, and gives nothing for one that was cancelled.
Recogniser = Callable[[Sequence[Any]], Reader | None]  # It gives a reader if a file's first records are of its format.


def as_rows(file: DataFile, annotations: Sequence[tuple[int, Annotation]]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield a row for each task. All rows have the same form of answer, so the whole file is looked at first."""
    tasks = _agreed(file, annotations)
    names = list(dict.fromkeys(name for _, each in tasks for name, values in each.choices.items() if values))
    several = {name for _, each in tasks for name, values in each.choices.items() if len(values) > 1}
    types = {kind for _, each in tasks for kind, _, _ in each.spans or ()}
    has_spans = bool(types) or (not names and any(each.spans is not None for _, each in tasks))
    is_prose = any(each.is_prose for _, each in tasks)
    if clash := types.intersection(names):
        raise row_error(file, "", f"{min(clash)!r:.40} names both a question and a type of span. Rename one.")
    _check_offsets(file, tasks)
    for number, each in tasks:
        # An input's own column must not be taken for the answer.
        row = {f"data.{name}" if field_key(name) in (*ANSWER, *LABEL) else name: v for name, v in each.fields.items()}
        chosen = {name: each.choices.get(name, []) for name in names}
        answer = {name: values if name in several else next(iter(values), None) for name, values in chosen.items()}
        if has_spans and each.answered:
            spans = each.spans or ()
            words = spans_answer(spans, str(row.get("text")), types)
            row |= answer | {"completion": answer | words, SPANS: [list(span) for span in spans]}
        elif has_spans or len(names) > 1:
            row |= answer | {"completion": answer if each.answered and any(chosen.values()) else None}
        elif names and is_prose:
            row["answers"] = chosen[names[0]]  # Each of several typed answers is right.
        elif names:
            row["label"] = answer[names[0]] if each.answered else None
        yield number, row


def _check_offsets(file: DataFile, tasks: Sequence[tuple[int, Annotation]]) -> None:
    """Warn if many spans cut words, as they do when texts were edited after they were annotated."""
    spans = [(number, each.fields["text"], *span[1:]) for number, each in tasks for span in each.spans or ()]
    cutting = [(number, text[start:end]) for number, text, start, end in spans if cuts_a_word(text, start, end)]
    if len(cutting) > CUTTING_SHARE * len(spans):
        log.warning(
            "%s: %d of %d spans start or end inside a word, such as %.40r (%s). Check that the texts are those that "
            "were annotated, and that each end is excluded.",
            *(file, len(cutting), len(spans), cutting[0][1], place_of(cutting[0][0])),
        )


def _agreed(file: DataFile, annotations: Sequence[tuple[int, Annotation]]) -> list[tuple[int, Annotation]]:
    """Return each task's commonest annotation, and among equals the last."""
    tasks: dict[Hashable, list[tuple[int, Annotation]]] = {}
    for index, (number, annotation) in enumerate(annotations):
        tasks.setdefault(index if annotation.task is None else (annotation.task,), []).append((number, annotation))
    agreed, disputed = [], 0
    for given in tasks.values():
        given = [pair for pair in given if pair[1].answered] or given
        votes = Counter(_vote(each) for _, each in given)
        agreed.append(max(reversed(given), key=lambda pair: votes[_vote(pair[1])]))
        disputed += len(votes) > 1
    if disputed:
        rule = "The commonest answer is taken, and in a tie the latest."
        log.warning("%s: annotators disagree on %s. %s", file, counted(disputed, "task"), rule)
    return agreed


def _vote(annotation: Annotation) -> Hashable:
    chosen = frozenset((name, value) for name, values in annotation.choices.items() for value in values)
    return chosen, annotation.spans or ()

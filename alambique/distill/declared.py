"""Hold a job's rows to the shape that --labels, --schema or --tools declares, and make rows of the labels' names."""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from alambique.data.files.data_file import DataFile
from alambique.data.rows.labels import match_label
from alambique.data.rows.source import Row
from alambique.distill.rows import OWN, Rows
from alambique.formatting import counted, first_few
from alambique.task.example import Example
from alambique.task.fields import parse_structure
from alambique.task.prompts import Prompt
from alambique.task.spec import AnswerShape, in_plain_words
from alambique.task.split import Split, apart_from

log = logging.getLogger(__name__)


def as_declared(rows: Rows, shape: AnswerShape) -> Rows:
    """Return the rows with their labels as declared. A user's answer that does not fit is an error."""
    data, examples, valid = (_fitting(each, shape) for each in (rows.data, rows.examples, rows.valid))
    return replace(rows, data=data, examples=examples, valid=valid)


def _fitting(rows: Sequence[Example], shape: AnswerShape) -> list[Example]:
    spellings = {answer: _spelling(answer, shape) for answer in {row.answer for row in rows} if answer}
    kept = []
    for row in rows:
        if answer := spellings.get(row.answer or "", row.answer):
            kept.append(replace(row, answer=answer, answer_role="label") if shape.labels else row)
        elif not row.answer:
            kept.append(row)
        elif row.origin in OWN:
            with row.row.blamed():
                raise ValueError(f"{row.answer!r:.80} {_misfit(shape)}. Change that flag, or fix the row.")
    if dropped := len(rows) - len(kept):
        log.warning("Left out %s, where a teacher's answer %s.", counted(dropped, "row"), _misfit(shape))
    return kept


def _misfit(shape: AnswerShape) -> str:
    if shape.labels:
        return f"is not among --labels ({first_few([f'{label!r:.40}' for label in shape.labels], 8)})"
    return "is no valid call of --tools" if shape.tools else "is not valid for --schema"


def _spelling(answer: str, shape: AnswerShape) -> str | None:
    """Return the answer to learn, or None if it has another shape."""
    if not shape.labels:
        return None if shape.read(answer) is None else answer
    if answer in shape.labels or not isinstance(several := parse_structure(answer), list):
        return match_label(answer, shape.labels)
    labels = [match_label(str(each), shape.labels) for each in several]
    return None if None in labels else json.dumps(labels, ensure_ascii=False)


def named_rows(shape: AnswerShape | None) -> list[Example]:
    """Return a written row for each label's name and description, so that a student knows a label that no row has."""
    if not shape:
        return []
    named = [(in_plain_words(label), label) for label in shape.labels]
    pairs = [*named, *((text, label) for label, text in shape.descriptions.items())]
    file = DataFile(Path("--labels"), "--labels")
    return [
        Example(Row(file, label, {"text": text}), Prompt((("user", text),), bare=True), label, "label", "written")
        for text, label in pairs
        if re.search(r"[^\W\d]{2}", text)  # A name such as "A" or "3" says nothing.
    ]


def with_named_rows(split: Split, shape: AnswerShape | None) -> Split:
    """Return the split with the labels' names among the rows that train, unless they are there already."""
    known = {row.prompt.text for row in split.train}
    new = [row for row in named_rows(shape) if row.prompt.text not in known]
    return replace(split, train=[*split.train, *apart_from([*split.dev, *split.test], new)])

"""Read a task's examples: each input, with its answer and that answer's origin where it has one."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from alambique.data.files.header import Named, field_key
from alambique.data.files.tables import is_heading
from alambique.data.rows.cells import written
from alambique.data.rows.columns import ANSWER, CLASS, LABEL, is_header
from alambique.data.rows.documents import is_unwanted, to_question
from alambique.data.rows.source import Row, exam_rows
from alambique.task.prompts import Prompt

Origin = Literal["given", "corrected", "teacher", "written"]


@dataclass(frozen=True)
class Example:
    row: Row
    prompt: Prompt  # It is laid out as training will lay out the row once it has a `completion`.
    answer: str | None
    answer_role: Literal["label", "completion"]
    origin: Origin = "given"


def read_examples(spec: str, columns: Named | None = None) -> list[Example]:
    """Return every row of a file, whether or not it has an answer."""
    return exam_rows(spec, columns, partial(is_header, named=columns, asking=True), _example, purpose="train")


def _example(row: Row) -> Example:
    if len(row.fields) == 1 and not is_heading(name := next(iter(row.fields))):
        raise ValueError(f'the header {name!r:.60} looks like a row. Put a line that says "text" above it.')
    _, answers = to_question(row.fields, row.named, row.usage)
    completed = row.fields if "completion" in map(field_key, row.fields) else row.fields | {"completion": None}
    prompt = Prompt.of(to_question(completed, row.named)[0])
    if is_unwanted(row.fields, row.named, row.usage):
        return Example(row, prompt, None, "completion")
    if not answers and (labels := label_of(row)):
        return Example(row, prompt, labels[0], "label")
    return Example(row, prompt, answers[0] if answers else None, "completion")


def label_of(row: Row) -> list[str]:
    """Return the label of a row that has no column for a completion."""
    if row.header.every(ANSWER) and "label" not in row.named:
        return []
    label = written(row.find("label", (*LABEL, *CLASS)), "label").strip()
    return [label] if label else []

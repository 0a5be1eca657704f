"""Read a task's examples: each input, with its answer and that answer's origin where it has one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from alambique.data.files.header import Named, field_key
from alambique.data.files.tables import is_heading
from alambique.data.rows.cells import written
from alambique.data.rows.columns import ANSWER, CLASS, LABEL, is_header
from alambique.data.rows.documents import is_unwanted, to_question
from alambique.data.rows.labels import first_combined, join_spellings
from alambique.data.rows.logs import Call, call_in, conversations_of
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
    return _read_together([spec], columns)


def _read_together(specs: Sequence[str], columns: Named | None) -> list[Example]:
    """Return the rows of several paths. Logged calls come last, since a Batch result may be in a later file."""
    known = partial(is_header, named=columns, asking=True)
    found = [
        each
        for spec in specs
        for each in exam_rows(spec, columns, known, lambda row: call_in(row) or example_of(row), purpose="train")
    ]
    examples = [each for each in found if isinstance(each, Example)]
    for row in conversations_of([each for each in found if isinstance(each, Call)]):
        with row.blamed():
            examples.append(replace(example_of(row), origin="teacher"))
    return examples


def read_rows_by_flag(
    specs: Mapping[str, Sequence[str]], columns: Mapping[str, str] | None
) -> dict[str, list[Example]]:
    """Read the files of each flag, with every label in one spelling. Only the rows of --data may lack an answer."""
    found = {flag: _read_together(paths, columns) for flag, paths in specs.items()}
    for flag, rows in found.items():
        for row in rows if flag != "--data" else ():
            with row.row.blamed():
                if row.answer is None:
                    raise ValueError(f"{flag} takes rows with answers, and this has none. Add a completion or a label.")
    labelled = [row for rows in found.values() for row in rows if row.answer_role == "label"]
    labels = [row.answer or "" for row in labelled]
    if combined := first_combined(labels):
        with labelled[labels.index(combined[0])].row.blamed():
            raise combined[1]
    spellings = join_spellings(labels, str(labelled[0].row.file)) if labelled else {}
    return {
        flag: [replace(row, answer=spellings[row.answer]) if row.answer in spellings else row for row in rows]
        for flag, rows in found.items()
    }


def example_of(row: Row) -> Example:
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

"""Read an exam's prompts with their expected answers."""

from dataclasses import dataclass
from functools import partial

from alambique.config.schema import ExamSpec
from alambique.data.files.header import flag, found, likely_texts
from alambique.data.rows.columns import ANSWER, is_header
from alambique.data.rows.documents import is_unwanted, to_question
from alambique.data.rows.source import Row, exam_rows
from alambique.evals.tasks.shots import worded
from alambique.task.example import label_of
from alambique.task.prompts import Prompt


@dataclass(frozen=True)
class Item:
    prompt: Prompt
    answers: list[str]  # Any of them is right.
    row: Row


def read_items(task: ExamSpec) -> list[Item]:
    known = partial(is_header, named=task.columns, asking=True)
    return [item for item in exam_rows(task.data, task.columns, known, partial(_item, task)) if item]


def _item(task: ExamSpec, row: Row) -> Item | None:
    if is_unwanted(row.fields, row.named, row.usage):
        return None
    asked, answers = to_question(row.fields, row.named, row.usage)
    if not (answers := answers or label_of(row)):
        if row.header.every(ANSWER) or row.header.given("completion", "answer", "label") or asked.kind == "chat":
            raise ValueError("it has no expected answer. Fix or remove the row.")
        likely = next((name for name in likely_texts(row.fields) if name not in row.usage.roles), "NAME")
        raise ValueError(f"no column of expected answers {found(row.fields)}. Name it with {flag('answer', likely)}.")
    if not task.prompt:
        return Item(Prompt.of(asked), answers, row)
    text = worded(task, Prompt.of(asked).text).rstrip(" ")
    gap = "" if text[-1].isspace() else " "
    return Item(Prompt((("user", text),), bare=True), [gap + answer.lstrip() for answer in answers], row)

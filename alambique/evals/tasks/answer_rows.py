"""Read an exam's prompts with their expected answers."""

from dataclasses import dataclass

from alambique.config.exams import ExamSpec
from alambique.data.files.header import flag, found, likely_texts
from alambique.data.rows.columns import ANSWER, CLASS, LABEL
from alambique.data.rows.documents import is_unwanted, to_question
from alambique.data.rows.source import Row
from alambique.errors import InputError
from alambique.evals.tasks.shots import worded
from alambique.task.example import Example, read_examples
from alambique.task.prompts import Prompt


@dataclass(frozen=True)
class Item:
    prompt: Prompt
    answers: list[str]  # Any of them is right.
    row: Row


def read_items(task: ExamSpec) -> list[Item]:
    items = []
    for example in read_examples(task.data, task.columns, task.blank or "auto", "test"):
        row = example.row
        with row.blamed():
            if not (is_unwanted(row.fields, row.named) or (example.answer is None and task.blank == "unanswered")):
                items.append(_item(task, example))
    if not items:
        raise InputError(f"{task.data}: no row has an expected answer.")
    return items


def _item(task: ExamSpec, example: Example) -> Item:
    row = example.row
    asked, answers = to_question(row.fields, row.named)
    if example.answer is None:
        placed = row.header.every((*ANSWER, *LABEL, *CLASS)) or row.header.given("completion", "answer", "label")
        if placed or asked.kind == "chat":
            raise ValueError("it has no expected answer. Fix or remove the row.")
        likely = next((name for name in likely_texts(row.fields) if name not in row.usage.roles), "NAME")
        raise ValueError(f"no column of expected answers {found(row.fields)}. Name it with {flag('answer', likely)}.")
    answers = answers if example.answer in answers else [example.answer]
    if not task.prompt:
        return Item(Prompt.of(asked), answers, row)
    text = worded(task, Prompt.of(asked).text).rstrip(" ")
    gap = "" if text[-1].isspace() else " "
    return Item(Prompt((("user", text),), bare=True), [gap + answer.lstrip() for answer in answers], row)

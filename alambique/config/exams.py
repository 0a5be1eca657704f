"""Define an evaluation, as a suite lists it or a recipe's gate measures it."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from alambique.config.values import (
    Blank,
    Columns,
    Count,
    Name,
    Section,
    Size,
    Text,
    Whole,
)

TASK_KEYS = {
    "shots": ("choices", "answers"),
    "prompt": ("choices", "answers"),
    "match": ("answers",),
    "language": ("language",),
    "max_tokens": ("answers", "language"),
}


class ExamSpec(Section):
    """One evaluation: an entry of a suite, or what a gate measures."""

    task: Literal["text", "choices", "last-word", "answers", "language", "decisions"]
    data: Text
    name: Text | None = None
    limit: Count | None = None
    shots: Annotated[Whole, Field(le=100)] | None = None
    prompt: Text | None = None
    match: Literal["exact", "number", "json"] | None = None
    language: Text | None = None
    max_tokens: Size | None = None
    columns: Columns | None = None
    blank: Blank | None = None
    join_labels: bool | None = None

    def read_like(self, blank: Blank, join_labels: bool) -> Self:
        """Return the task, reading blanks and labels as a run does unless it says otherwise."""
        join_labels = join_labels if self.join_labels is None else self.join_labels
        return self.model_copy(update={"blank": self.blank or blank, "join_labels": join_labels})

    @model_validator(mode="after")
    def _keys_fit_the_task(self) -> Self:
        for key, tasks in TASK_KEYS.items():
            if getattr(self, key) is not None and self.task not in tasks:
                raise ValueError(f"{key} belongs to the task {' or '.join(tasks)}, not to {self.task}")
        if self.prompt and "{question}" not in self.prompt:
            raise ValueError("prompt must hold {question}, where each item's text goes")
        return self


class Gate(ExamSpec):
    """With `against`, the limits apply to this model's figure minus that model's."""

    name: Name
    against: Text | None = None
    at_least: float | None = None
    at_most: float | None = None

    @model_validator(mode="after")
    def _can_pass_and_fail(self) -> Self:
        low, high = self.at_least, self.at_most
        if low is None and high is None:
            raise ValueError(f"the gate {self.name} has no limit. Give it at_least or at_most")
        if low is not None and high is not None and low > high:
            raise ValueError(f"the gate {self.name} can never pass: at_least is above at_most")
        if self.task != "text" and max(abs(low or 0), abs(high or 0)) > 1:
            raise ValueError(f"the gate {self.name} limits an accuracy, which is at most 1. Write 90% as 0.9")
        return self


class Suite(Section):
    format: Literal[1] = 1
    name: Text | None = None
    tasks: Annotated[list[ExamSpec], Field(min_length=1, max_length=256)]

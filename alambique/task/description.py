"""Work out once what a task is: the kind of its answers, their metric, and the answers that need no model."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from alambique.task.calls import fenced_json
from alambique.task.example import Example
from alambique.task.fields import parse_structure
from alambique.task.metrics import Grades, Kind, Metric, grade, metric_for, values_of
from alambique.task.spec import AnswerShape

SHAPED_ROWS = 20_000  # The kind is judged from this many rows.
KIND_WORDS = {"label": "labels", "labels": "lists of labels", "json": "JSON", "text": "free text"}


@dataclass(frozen=True)
class Task:
    kind: Kind
    metric: Metric
    commonest: str
    empty: str | None  # This is the answer that says nothing, if the rows have one.
    longest: int  # No answer has more bytes.

    def value_of(self, answer: str) -> Any:
        """Return an answer as a prediction holds it."""
        value = parse_structure(answer) if self.kind in ("json", "labels") else None
        return (answer.strip() if self.kind != "text" else answer) if value is None else value

    def grade(self, got: Sequence[str | None], examples: Sequence[Example]) -> Grades:
        return grade(self.kind, got, [each.answer or "" for each in examples], self.metric)

    def baselines(self, examples: Sequence[Example]) -> dict[str, Grades]:
        """Return the grades of the answers that need no model."""
        answers = {"the commonest answer": [self.commonest] * len(examples)}
        answers |= {"the empty answer": [self.empty or ""] * len(examples)}
        answers |= {"a copy of the input": [each.prompt.text for each in examples]} if self.kind == "text" else {}
        return {name: self.grade(got, examples) for name, got in answers.items()}


def plain_answer(answer: str) -> str:
    """Return an answer without the code fence that a chat model puts around JSON."""
    return (fenced_json(answer) or answer) if "```" in answer else answer


def shape_of(examples: Sequence[Example]) -> AnswerShape:
    """Return the shape that the examples' answers show."""
    are_labels = any(each.answer_role == "label" for each in examples)

    def of(rows: Sequence[Example]) -> AnswerShape:
        return AnswerShape.of([each.answer or "" for each in rows], are_labels, [each.prompt.text for each in rows])

    shape = of(examples[:: 1 + len(examples) // SHAPED_ROWS])
    return of(examples) if shape.labels and len(examples) >= SHAPED_ROWS else shape  # A sample may lack a rare label.


def describe_task(examples: Sequence[Example]) -> Task:
    answers = [plain_answer(each.answer or "") for each in examples]
    sample = [answer for answer in answers[:: 1 + len(answers) // SHAPED_ROWS] if answer.strip()]
    values, counts = list(map(parse_structure, sample)), Counter(sample)
    are_labels = any(each.answer_role == "label" for each in examples)
    kind: Kind = AnswerShape.of(sample[:2000], are_labels).kind
    if kind != "json":
        one_label = len(counts) == 1 and len(sample[0]) < 60
        kind = "label" if are_labels or one_label else AnswerShape.of(sample).kind
    if are_labels and any(isinstance(value, list) and all(isinstance(i, str) for i in value) for value in values):
        kind = "labels" if not any(isinstance(value, dict) for value in values) else kind
    ranked = [answer for answer, _ in Counter(answers).most_common(1000)]
    empty = next((answer for answer in ranked if not values_of(kind, answer)), None)
    return Task(kind, metric_for(kind, answers), ranked[0], empty, len(max(answers, key=len).encode()))


def spelt(task: Task, answer: str) -> str:
    """Return an answer as the task's files hold it: JSON without a fence, and a lone label among lists as a list."""
    answer = plain_answer(answer) if task.kind == "json" else answer
    if task.kind == "labels" and parse_structure(answer) is None:
        return json.dumps([answer] if answer else [], ensure_ascii=False)
    return answer

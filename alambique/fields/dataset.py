"""Read the rows of a field student's run, and learn its plan from them. This needs no torch."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from alambique.errors import InputError
from alambique.fields.locating import Text
from alambique.fields.planning import learn_plan
from alambique.fields.questions import with_question
from alambique.fields.targets import Aligner, Row, with_guide
from alambique.models.progress import Progress
from alambique.runtime.plan import Plan
from alambique.runtime.student import MAX_CHARS
from alambique.task.description import Task, describe_task, spelt
from alambique.task.example import Example
from alambique.task.grounding import ungrounded
from alambique.task.split import split_examples

SMALLEST_WINDOW = 64

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    task: Task
    plan: Plan
    train: list[Row]
    dev: list[Row]
    dev_examples: list[Example]
    unanswered: list[str]
    ungrounded: int = 0  # So many training rows were left out.

    @property
    def window(self) -> int:
        """Return the most words to read at once, which is what nearly all training rows stay within."""
        return max(SMALLEST_WINDOW, int(np.quantile([len(row.keys) for row in self.train], 0.99)))


def check_lengths(examples: Sequence[Example]) -> None:
    for example in examples:
        if (length := len(example.prompt.text)) > MAX_CHARS:
            with example.row.blamed():
                raise ValueError(f"its input has {length:,} characters, and a student reads {MAX_CHARS:,}. Split it.")


def prepare(
    examples: Sequence[Example], valid: Sequence[Example], plan: Plan | None = None, keeps_all: bool = False
) -> Dataset:
    """Return the dataset. Without `valid`, some examples are held out. `plan` is a teacher's, if there is one.

    Training rows that their own input contradicts are left out, unless it `keeps_all`.
    """
    check_lengths([*examples, *valid])
    train = [each for each in examples if each.answer is not None]
    if not train:
        raise InputError("no row has an answer. Name their column with --column label=NAME or completion=NAME.")
    task = describe_task([*train, *valid])
    if not (dev := [each for each in valid if each.answer is not None]):
        split = split_examples(train)
        train, dev = [*split.train, *split.dev], split.test
    train, dev = ([replace(each, answer=spelt(task, each.answer or "")) for each in rows] for rows in (train, dev))
    wrong = [False] * len(train) if keeps_all or task.kind != "json" else ungrounded(train)
    train = [each for each, is_wrong in zip(train, wrong, strict=True) if not is_wrong]
    read = [(Text(each.prompt.text), task.value_of(each.answer or "")) for each in (*train, *dev)]
    learned = plan or with_question(learn_plan(read[: len(train)], task.kind), read[: len(train)])
    aligner, progress, rows = Aligner(learned), Progress(len(read), "rows aligned"), []
    for (text, value), example in zip(read, (*train, *dev), strict=True):
        rows.append(Row.of(learned, text, aligner.target(text, value, example.spans)))
        progress.advance(1)
    learned = plan or with_guide(learned, [row.target for row in rows[: len(train)]])
    unanswered = [each.prompt.text for each in examples if each.answer is None]
    return Dataset(task, learned, rows[: len(train)], rows[len(train) :], dev, unanswered, sum(wrong))

"""`alambique decide`: from flags or a file to decisions, each in a form that training can read again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from alambique.data.decoding import is_unicode
from alambique.decide.explaining import explain
from alambique.decide.fields import Row, check_options
from alambique.decide.loading import lay_out, load_decider, score_rows, stored_layout
from alambique.decide.portable import TooLong, state_text
from alambique.decide.rows import joined, labels_of, read_decisions, with_options
from alambique.errors import InputError
from alambique.models.resolve import ModelRef

Answer = dict[str, Any]


@dataclass(frozen=True)
class Asked:
    """For a file, the question and options stand in where a row has none."""

    state: str
    question: str
    options: Sequence[str]
    explain: bool

    def __post_init__(self) -> None:
        if not all(map(is_unicode, (state_text(self.state), self.question, *self.options))):
            raise InputError("the text given is not valid UTF-8. Set the terminal's encoding to UTF-8.")
        try:
            if self.options:
                check_options(list(self.options))
        except ValueError as error:
            raise InputError(f"--option: {error}") from error


def decide_one(model: ModelRef, asked: Asked) -> Answer:
    layout = stored_layout(model)
    row = Row(state_text(asked.state), asked.question, tuple(asked.options or layout.head.options), {}, {})
    if not row.options:
        raise InputError(f"{model.name} was trained on no single set of options. Give --option twice or more.")
    try:
        lay_out(layout, row)
    except TooLong as error:
        raise InputError(f"{error}. Nothing is cut to fit: shorten it, or train with a larger data.context.") from error
    return _answers(model, [row], asked)[0]


def decide_many(model: ModelRef, spec: str, asked: Asked) -> list[Answer]:
    known = stored_layout(model).head.options
    rows = read_decisions(spec, model.run.recipe().data.field if model.run else None)
    rows = with_options(rows, asked.options or joined(labels_of(rows), known))
    return _answers(model, [replace(row, question=row.question or asked.question) for row in rows], asked)


def _answers(model: ModelRef, rows: list[Row], asked: Asked) -> list[Answer]:
    decider, answers = load_decider(model), []
    for row, cosines in zip(rows, score_rows(decider, rows), strict=True):
        question = row.question or decider.layout.head.question
        answer: Answer = {"state": row.state, "question": question, "options": row.options}
        if isinstance(cosines, np.ndarray):
            decision = decider.conclude(row.options, cosines)
            answer |= decision._asdict()
            answer |= {"explanation": explain(decider, row, decision)} if asked.explain else {}
        else:
            answer |= {"choice": None, "refused": f"{row.place}: {cosines}"}
        answers.append(answer)
    return answers

"""Turn the flags or the file of `alambique decide` into decisions, each in a form that training can read again."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from alambique.data.files.data_file import is_unicode
from alambique.data.files.header import Named
from alambique.decide.fields import Row, check_options
from alambique.decide.model import lay_out, load_decider, score_rows, stored_layout
from alambique.decide.portable import Decider, Decision, TooLong, state_text
from alambique.decide.rows import joined, labels_of, read_decisions, with_one_spelling, with_options
from alambique.errors import InputError
from alambique.models.resolve import ModelRef

Answer = dict[str, Any]
MAX_PATH_CHARS = 200  # a field nested deeper is taken out whole
SENTENCE = re.compile(r"\S.*?(?:[.!?…]+[\"'”’»)]*(?=\s)|[。！？]+|$)", re.MULTILINE)


@dataclass(frozen=True)
class Asked:
    """Holds what the flags ask. For a file, the question and options stand in where a row has none."""

    state: str
    question: str
    options: Sequence[str]
    explain: bool
    device: str = "auto"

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


def decide_many(model: ModelRef, spec: str, asked: Asked, columns: Named | None = None) -> list[Answer]:
    known = stored_layout(model).head.options
    data = model.run.recipe().data if model.run else None
    rows = read_decisions(
        spec, data.field if data else None, columns, data.columns if data else None, join_labels=False
    )
    rows = with_one_spelling(rows, spec, asked.options or known) if not data or data.join_labels else rows
    rows = with_options(rows, asked.options or joined(labels_of(rows), known))
    return _answers(model, [replace(row, question=row.question or asked.question) for row in rows], asked)


def _answers(model: ModelRef, rows: list[Row], asked: Asked) -> list[Answer]:
    decider, answers = load_decider(model, asked.device), []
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


def explain(decider: Decider, row: Row, decision: Decision) -> dict[str, Any] | None:
    """Return the part of the state whose removal shifts the most probability, or None for a row without a state."""
    parts = dict(removals(row.state))
    before = np.array(list(decision.probabilities.values()))
    found: list[dict[str, Any]] = []
    scored = score_rows(decider, [replace(row, state=rest) for rest in parts])
    for part, cosines in zip(parts.values(), scored, strict=True):
        if isinstance(cosines, np.ndarray):
            without = decider.conclude(row.options, cosines)
            found.append(
                {
                    "sentence": part,
                    "shift": float(np.abs(np.array(list(without.probabilities.values())) - before).sum() / 2),
                    "probability_without": without.probabilities[decision.choice],
                    "choice_without": without.choice,
                }
            )
    return max(found, key=lambda each: each["shift"], default=None)


def removals(state: str) -> Iterator[tuple[str, str]]:
    """Yield what is left and what was taken out, for each sentence of a text or each field of a JSON state."""
    try:
        value = json.loads(state) if state.startswith(("{", "[")) else state
    except (ValueError, RecursionError):
        value = state
    return ((state_text(rest), part) for rest, part in _without(value, ""))


def _without(value: Any, path: str) -> Iterator[tuple[Any, str]]:
    if isinstance(value, str):
        for found in SENTENCE.finditer(value):
            rest = value[: found.start()] + value[found.end() :].lstrip(" ")
            yield rest.strip(), f"{path}{': ' if path else ''}{found[0].strip()}"
        return
    for key in value if isinstance(value, dict) else range(len(value)):
        inner, rest = value[key], value.copy()
        place = f"{path}[{key}]" if isinstance(value, list) else f"{path}{'.' if path else ''}{key}"
        parts = SENTENCE.findall(inner)[1:] if isinstance(inner, str) else isinstance(inner, dict | list) and inner
        if parts and len(place) < MAX_PATH_CHARS:
            for less, part in _without(inner, place):
                rest = value.copy()
                rest[key] = less
                yield rest, part
        else:
            del rest[key]
            yield rest, f"{place}: {inner if isinstance(inner, str) else json.dumps(inner)}"


def decide_states(decider: Decider, states: Sequence[Any], question: str, options: Sequence[str]) -> list[Decision]:
    """Decide on each state with a model that is already loaded. A state that is too long is an error."""
    asked = Asked("", question.strip(), [option.strip() for option in options], explain=False)
    if not (offered := tuple(asked.options or decider.layout.head.options)):
        raise InputError("the model was trained on no single set of options. Give two or more options.")
    rows = [Row(state_text(state), asked.question, offered, {}, {}) for state in states]
    for number, row in enumerate(rows, 1):
        if not (row.state or row.question) or not is_unicode(row.state):
            raise InputError(f"state {number} is empty or not valid Unicode. Fix or remove it.")
    decisions = []
    for number, cosines in enumerate(score_rows(decider, rows), 1):
        if not isinstance(cosines, np.ndarray):
            raise InputError(f"state {number}: {cosines}. Nothing is cut to fit, so shorten it.")
        decisions.append(decider.conclude(offered, cosines))
    return decisions

"""Predict with a model that answers prompts, and write the rows that one student answers for another."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from operator import itemgetter
from pathlib import Path

from alambique.backends.answerers import Answerer, Question
from alambique.backends.reply import Reply
from alambique.models.prompting import prompting_of
from alambique.models.resolve import ModelRef
from alambique.runtime.prediction import Prediction, Predictor
from alambique.task.description import Task
from alambique.task.example import Example
from alambique.task.fields import parse_structure
from alambique.task.files import write_examples
from alambique.task.prompts import Prompt

MOST_TOKENS = 512


def takes_bare_prompts(model: ModelRef) -> bool:
    prompting = None if model.decides or model.reads_fields else prompting_of(model)
    return prompting is None or (prompting.form != "chat" and not prompting.suffix)


def replies_to(answerer: Answerer, texts: Sequence[str], bare: bool, most_tokens: int) -> list[tuple[Reply, float]]:
    """Return the greedy reply to each text with its confidence, which is 0 if the reply was cut off."""
    questions = [Question(Prompt((("user", unicodedata.normalize("NFC", text)),), bare)) for text in texts]
    replies = sorted(answerer.answer(questions, most_tokens), key=itemgetter(0))
    return [(reply, (reply.confidence or 0.0) if reply.ended else 0.0) for _, reply in replies]


class _Asking:
    def __init__(self, answerer: Answerer, bare: bool, most_tokens: int) -> None:
        self._answerer, self._bare, self._most_tokens = answerer, bare, most_tokens

    def predict(self, inputs: Sequence[str]) -> list[Prediction]:
        found = []
        for reply, confidence in replies_to(self._answerer, inputs, self._bare, self._most_tokens):
            if reply.refusal:
                raise ValueError(reply.refusal)
            value = parse_structure(reply.text)
            found.append(Prediction(reply.text if value is None else value, confidence))
        return found


@contextmanager
def asking(answerer: Answerer, bare: bool = True, most_tokens: int = MOST_TOKENS) -> Iterator[Predictor]:
    with closing(answerer):
        yield _Asking(answerer, bare, most_tokens)


def write_surest(path: Path, answers: Sequence[tuple[Example, str, float]], share: float, task: Task) -> None:
    """Write the surest `share` of the rows. Labels are ranked one at a time, or the rare and hard ones would vanish."""
    groups = defaultdict(list)
    for example, answer, _ in sorted(answers, key=lambda each: -each[2]):
        groups[answer if task.kind == "label" else ""].append(replace(example, answer=answer, origin="teacher"))
    sure = [example for group in groups.values() for example in group[: round(share * len(group))]]
    write_examples(path, sure, task)

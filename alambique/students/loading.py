"""Open the run or the release of any student as something that predicts."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from alambique.backends.answerers import Answerer, Question, open_answerer
from alambique.runtime.prediction import Prediction, Predictor
from alambique.task.fields import parse_structure
from alambique.task.prompts import Prompt


class _Answering:
    def __init__(self, answerer: Answerer) -> None:
        self._answerer = answerer

    def predict(self, inputs: Sequence[str]) -> list[Prediction]:
        questions = [Question(Prompt((("user", text),), bare=True)) for text in inputs]
        replies = [reply for _, reply in sorted(self._answerer.answer(questions, 256), key=lambda pair: pair[0])]
        return [Prediction(parse_structure(reply.text) or reply.text, reply.confidence or 0.0) for reply in replies]


@contextmanager
def open_predictor(spec: str, device: str = "auto") -> Iterator[Predictor]:
    with closing(open_answerer(spec, None, device)) as answerer:
        yield _Answering(answerer)

"""Have a student answer rows within a time limit, and grade its answers."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from alambique.models.progress import Progress
from alambique.runtime.prediction import Prediction, Predictor
from alambique.task.description import Task
from alambique.task.example import Example
from alambique.task.metrics import Grades, answer_text

CHUNK_ROWS = 25
FEWEST_ROWS, FEWEST_SECONDS = 50, 5  # However short the time, this many rows are answered, and for this long.


@dataclass(frozen=True)
class Answered:
    examples: Sequence[Example]
    predictions: list[Prediction | None]  # None stands for a row that the student refused as too long.
    grades: Grades
    seconds: float

    @property
    def texts(self) -> list[str | None]:
        return _texts(self.predictions)

    @property
    def confidences(self) -> np.ndarray:
        return np.array([each.confidence if each else 0.0 for each in self.predictions])


def _texts(predictions: Sequence[Prediction | None]) -> list[str | None]:
    return [answer_text(each.value) if each else None for each in predictions]


def answer_rows(
    predictor: Predictor, task: Task, examples: Sequence[Example], seconds: float, noun: str, fewest: int = FEWEST_ROWS
) -> Answered:
    """Answer the rows in order until `seconds` are spent. Held-out rows are shuffled, so any start is a sample."""
    started, progress, found = time.monotonic(), Progress(len(examples), f"{noun} rows"), list[Prediction | None]()
    deadline = started + max(seconds, FEWEST_SECONDS)
    while len(found) < len(examples) and (len(found) < fewest or time.monotonic() < deadline):
        chunk = [each.prompt.text for each in examples[len(found) : len(found) + CHUNK_ROWS]]
        found += _predicted(predictor, chunk)
        progress.advance(len(chunk))
    spent, examples = time.monotonic() - started, examples[: len(found)]
    return Answered(examples, found, task.grade(_texts(found), examples), spent)


def _predicted(predictor: Predictor, texts: list[str]) -> Sequence[Prediction | None]:
    try:
        return predictor.predict(texts)
    except ValueError:
        return [None] if len(texts) == 1 else [each for text in texts for each in _predicted(predictor, [text])]

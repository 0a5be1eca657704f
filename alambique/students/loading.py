"""List the kinds of student, and open the run or the release of any of them as something that predicts."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from alambique.backends.answerers import scoring_gguf
from alambique.backends.llama_server import names_gguf
from alambique.models.resolve import ModelRef, resolve
from alambique.release.extras import CONFIDENCE_FILE, read_extras
from alambique.runtime.prediction import Prediction, Predictor
from alambique.students.asking import asking
from alambique.students.decider import DecisionStudent
from alambique.students.fields import FieldsStudent
from alambique.students.generator import GeneratorStudent
from alambique.students.protocol import Student

# They propose in this order, the cheapest first. The last opens any model that the others do not.
STUDENTS: dict[str, Student] = {each.name: each for each in (FieldsStudent(), DecisionStudent(), GeneratorStudent())}


@dataclass(frozen=True)
class _Thresholded:
    inner: Predictor
    threshold: float

    def predict(self, inputs: Sequence[str]) -> list[Prediction]:
        return [replace(each, sure=each.confidence >= self.threshold) for each in self.inner.predict(inputs)]


@contextmanager
def open_predictor(spec: str, device: str = "auto") -> Iterator[Predictor]:
    """Yield the model as a predictor. Its answers are sure from the threshold that `distill` stored with it."""
    opened: AbstractContextManager[Predictor]
    if names_gguf(spec):
        served, model = scoring_gguf(Path(spec)), ModelRef(Path(spec).parent)
        opened = asking(served, bare=not served.chats)
    else:
        model = resolve(spec).check_model()
        opened = next(student for student in STUDENTS.values() if student.owns(model)).open(model, device)
    threshold = read_extras(model).get(CONFIDENCE_FILE, {}).get("threshold", math.inf)
    with opened as predictor:
        yield _Thresholded(predictor, threshold)

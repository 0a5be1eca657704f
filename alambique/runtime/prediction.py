"""Describe what a student answers to one input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Span:
    """The characters `start` to `end` of the input, from which a value of `field` was read."""

    field: str
    start: int
    end: int
    confidence: float


@dataclass(frozen=True)
class Prediction:
    value: Any  # This is a label, a list of labels, a JSON value or a text.
    confidence: float
    sure: bool = False  # The confidence reaches the threshold that `distill` chose.
    spans: tuple[Span, ...] = ()


class Predictor(Protocol):
    def predict(self, inputs: Sequence[str]) -> list[Prediction]:
        """Return an answer to each input. An input past the student's limit raises ValueError."""

"""Define an exam, whose items are read without torch, and a model's scores on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from alambique.backends.loaded import LoadedModel
from alambique.evals.predictions import Prediction

if TYPE_CHECKING:
    from alambique.backends.answerers import Answerer

Tree = tuple[list[int], list[list[int]]]  # the ids of a question, and of each option after it


@dataclass(frozen=True)
class Scores:
    earned: np.ndarray  # by item: 1 or 0, or its bits; NaN where it is too long for the model
    sizes: np.ndarray | None = None  # by item, the bytes that its bits are divided by
    chance: float = 0.0
    figures: dict[str, Any] = field(default_factory=dict)  # go into the result as they are
    remarks: dict[str, int] = field(default_factory=dict)  # counts of scored items that a reader should know of
    predictions: Sequence[Prediction] = ()


@dataclass(frozen=True)
class Exam:
    texts: list[str]  # by item: what would give it away, had the model been trained on it
    fingerprint: str
    score: Callable[[LoadedModel], Scores]
    skipped: dict[str, int] = field(default_factory=dict)  # rows that are no item, by cause
    needs_template: bool = False
    score_served: "Callable[[Answerer], Scores] | None" = None  # Only an exam that needs just generated text has it.
    task: str = ""  # These two are the names that its result goes by.
    data: str = ""

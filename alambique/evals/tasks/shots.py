"""Choose the solved examples before an item, from the same file, alike for every model and every --limit."""

import random
from collections.abc import Callable, Sequence
from typing import TypeVar

from alambique.config.exams import ExamSpec
from alambique.errors import InputError

FEWER_SHOTS = "with fewer shots, to fit the context"

Laid = TypeVar("Laid")


def draw_shots(task: ExamSpec, texts: Sequence[str]) -> Callable[[int], list[int]]:
    """Return a function from an item's index to its examples' indexes, which are never copies of the item."""
    wanted = task.shots or 0
    distinct = list({text: index for index, text in enumerate(texts)}.values())
    if wanted >= len(distinct):
        raise InputError(f"{task.data}: {wanted} shots need {wanted + 1} different items. Ask for fewer.")

    def shots(index: int) -> list[int]:
        drawn = random.Random(index).sample(distinct, wanted + 1)
        return [other for other in drawn if texts[other] != texts[index]][:wanted]

    return shots


def fit_shots(shots: list[int], lay_out: Callable[[list[int]], Laid | None]) -> tuple[Laid | None, bool]:
    """Return the layout with as many shots as fit, and whether any had to go. `lay_out` gives None if too long."""
    for dropped in range(len(shots) + 1):
        if (laid := lay_out(shots[dropped:])) is not None:
            return laid, dropped > 0
    return None, False


def worded(task: ExamSpec, question: str) -> str:
    return task.prompt.replace("{question}", question) if task.prompt else question

"""Write review.xlsx: the training rows whose answers are most likely wrong, and then those that are least sure.

Each row is judged by a linear student that trained on the other folds. No dev or test row is listed, since fixing only
those that a model disputes would flatter it.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from alambique.data.files.writing import MAX_CELL_CHARS, write_rows
from alambique.data.rows.corpus import stable_order
from alambique.data.rows.review_sheet import COLUMNS
from alambique.fields.dataset import Dataset, prepare
from alambique.fields.linear import fit_linear
from alambique.fields.mixing import MARGINS, USUAL
from alambique.fields.saving import linear_part
from alambique.runtime.decoding import Decoder
from alambique.runtime.prediction import Prediction
from alambique.task.example import Example
from alambique.task.metrics import answer_text
from alambique.task.split import near_copy_groups

MOST_ROWS, MOST_DISPUTED = 500, 400
REVIEW_SHARE = 0.05  # This is a share of the minutes.
MOST_SECONDS = 30
# One core of 2020 judges about this many words a second. Where answers have no spans to find, it is faster.
WORDS_A_SECOND, LABEL_SPEED = 5000, 4
FEWEST_WORDS = 10_000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Judged:
    row: Example
    suggested: str
    confidence: float
    right: float  # This is 1 where the suggestion is the row's answer.


def write_review(path: Path, train: Sequence[Example], are_labels: bool, minutes: float) -> None:
    """Write the sheet, from as many rows as a share of `minutes` allows. That is estimated, so that a sheet repeats."""
    seconds = min(REVIEW_SHARE * 60 * minutes, MOST_SECONDS)
    words = max(seconds * WORDS_A_SECOND * (LABEL_SPEED if are_labels else 1), FEWEST_WORDS)
    # Each version has other rows or more fixes, and so another sample.
    rows = [train[at] for at in stable_order(len(train), len(train), sum(row.origin == "corrected" for row in train))]
    total = np.cumsum([len(row.prompt.text) / 5 for row in rows])
    rows = rows[: max(int(np.searchsorted(total, words, "right")), 20)]
    judged = [each for each in _cross_validated(rows, 5 if 4 * total[-1] < words else 2, seconds) if _is_listed(each)]
    disputed = sorted((each for each in judged if each.right < 1), key=lambda each: each.confidence * (each.right - 1))
    unsure = sorted((each for each in judged if each.right >= 1), key=lambda each: each.confidence)
    listed = [*disputed[:MOST_DISPUTED], *unsure][:MOST_ROWS]
    cells = [(each.row.prompt.text, each.row.answer, each.suggested, None) for each in listed]
    write_rows(path, [dict(zip(COLUMNS, each, strict=True)) for each in cells], COLUMNS)
    log.info("A linear model disputes %s of %s answers that it did not see.", f"{len(disputed):,}", f"{len(judged):,}")


def _is_listed(judged: Judged) -> bool:
    """Say whether a row is still to be reviewed, and fits a sheet even if all of it has to be escaped."""
    texts = judged.row.prompt.text, judged.row.answer or "", judged.suggested
    sizes = (len(text) + 6 * sum(letter < " " or letter == "_" for letter in text) for text in texts)
    return judged.row.origin != "corrected" and max(sizes) <= MAX_CELL_CHARS


def _cross_validated(rows: Sequence[Example], folds: int, seconds: float) -> Iterator[Judged]:
    """Judge each row by a model that saw neither it nor a near-copy, which may repeat its mistake."""
    whole = prepare(rows, rows[:1], keeps_all=True)
    groups = near_copy_groups([row.prompt.text for row in rows])
    for fold in range(folds):
        held = [at for at, group in enumerate(groups) if group % folds == fold]
        if 0 < len(held) < len(rows):
            others = [row for row, group in zip(whole.train, groups, strict=True) if group % folds != fold]
            examples = [rows[at] for at in held]
            found = _predicted(replace(whole, train=others, dev=[whole.train[at] for at in held]), seconds)
            texts = [answer_text(each.value) for each in found]
            right = whole.task.grade(texts, examples).right.tolist()
            yield from map(Judged, examples, texts, (each.confidence for each in found), right)


def _predicted(dataset: Dataset, seconds: float) -> list[Prediction]:
    outputs = linear_part(fit_linear(dataset.plan, dataset.train, seconds), dataset).outputs
    decoder = Decoder(dataset.plan, MARGINS["tags"] * outputs.moves, USUAL)
    return [
        decoder.decode(row.text.text, row.text.words, MARGINS["tags"] * tags, MARGINS["labels"] * labels)
        for row, tags, labels in zip(dataset.dev, outputs.tags, outputs.labels, strict=True)
    ]

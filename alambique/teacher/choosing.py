"""Choose the rows that a teacher is asked about: first a spread, and then those that a quick student is least sure of.

Chosen rows are no random sample, so they may only be trained on. Dev and test are split off and answered beforehand.
"""

import logging
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

from alambique.files import fingerprint
from alambique.formatting import counted
from alambique.runtime.prediction import Prediction
from alambique.task.example import Example
from alambique.task.metrics import Kind, answer_text, grade
from alambique.task.split import near_copy_groups
from alambique.teacher.labeller import NOT_ASKED, Labeller
from alambique.teacher.shots import input_of

Predict = Callable[[list[str]], list[Prediction]]
Fit = Callable[[list[Example]], Predict]

ROUNDS, SMALLEST_ROUND = 10, 16
CANDIDATES = 20_000  # A round looks at this many rows, drawn afresh.
SHORTLIST = 3  # A round's rows are a spread of so many times as many unsure ones, which would otherwise be alike.
PLATEAU_ROUNDS = 3  # Dev is small and its score noisy, so the means of so many rounds are compared.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choice:
    rows: list[Example]  # These were asked about, and are as the pool has them. `label_rows` adds their answers.
    curve: list[tuple[int, float]]  # It holds the number of answered rows and the dev score, for each student.
    stopped_early: bool


def choose_rows(
    labeller: Labeller,
    pool: Sequence[Example],
    fit: Fit,
    known: Sequence[Example] = (),
    dev: Sequence[Example] = (),
    reserve: int = 0,
) -> Choice:
    """Ask about rows of `pool` in rounds, until the budget is down to `reserve` or the score on `dev` stops rising.

    `known` are training rows that have answers already. Each round is journalled, so a rerun fits no student again.
    """
    texts = [input_of(row.prompt) for row in pool]
    name, budget = f"chosen {fingerprint(texts)[:16]}", labeller.budget
    # A near-copy of an answered row teaches little, so each group is asked about once.
    groups = near_copy_groups([*(input_of(row.prompt) for row in known), *texts])
    first_of = {group: index for index, group in reversed(list(enumerate(groups, -len(known))))}
    waiting = {index for index in first_of.values() if index >= 0}
    size = max(SMALLEST_ROUND, -(-min(len(waiting), budget.limit or len(waiting)) // ROUNDS))
    chosen, answered, curve = list[int](), list(known), list[tuple[int, float]]()

    def next_round(count: int, seed: int) -> dict[str, Any]:
        candidates = random.Random(seed).sample(sorted(waiting), min(len(waiting), max(CANDIDATES, count)))
        score = None
        # A student that knows only written rows is least sure of the oddest real ones, which teach little.
        real = sum(row.origin != "written" for row in answered)
        if real >= SMALLEST_ROUND and len({row.answer for row in answered}) > 1:
            predict = fit(list(answered))
            score = float(scores_of(predict, dev, labeller.prompt.shape.kind).mean()) if dev else None
            if score is not None and _has_plateaued([*(each for _, each in curve), score]):
                return {"rows": [], "score": score}
            confidences = [each.confidence for each in predict([texts[index] for index in candidates])]
            candidates = [candidates[place] for place in np.argsort(confidences, kind="stable")[: SHORTLIST * count]]
        return {"rows": [candidates[place] for place in spread([texts[i] for i in candidates], count)], "score": score}

    for number in range(len(pool)):
        count, note = size if budget.left is None else min(size, budget.left - reserve), f"{name} {number}"
        if not waiting or (count < 1 and note not in labeller.journal.notes):
            break
        found = labeller.journal.remembered(note, partial(next_round, count, number))
        if found["score"] is not None:
            curve.append((len(answered), found["score"]))
            log.info(
                "From %s, a quick student scores %.1f on dev.", counted(len(answered), "row"), 100 * found["score"]
            )
        if not found["rows"]:
            log.info("The score has stopped rising, so the teacher is asked about no more rows.")
            return Choice([pool[index] for index in sorted(chosen)], curve, True)
        readings = labeller.ask([pool[index].prompt for index in found["rows"]])
        if not chosen:
            labeller.check_batch(readings)
        waiting -= set(found["rows"])
        for index, reading in zip(found["rows"], readings, strict=True):
            chosen += [] if reading is NOT_ASKED else [index]
            answered += [] if reading.fault else [replace(pool[index], answer=reading.answer, origin="teacher")]
    return Choice([pool[index] for index in sorted(chosen)], curve, False)


def scores_of(predict: Predict, rows: Sequence[Example], kind: Kind) -> np.ndarray:
    """Return a student's score on each of the answered rows, from 0 to 1."""
    got = [answer_text(each.value) for each in predict([input_of(row.prompt) for row in rows])]
    return grade(kind, got, [row.answer or "" for row in rows]).right


def _has_plateaued(scores: list[float]) -> bool:
    recent, before = scores[-PLATEAU_ROUNDS:], scores[-2 * PLATEAU_ROUNDS : -PLATEAU_ROUNDS]
    return len(before) == PLATEAU_ROUNDS and fmean(recent) <= fmean(before)


def spread(texts: Sequence[str], count: int) -> list[int]:
    """Return the places of `count` texts that are far from each other and near many others, by k-means++ seeding."""
    from sklearn.cluster import kmeans_plusplus
    from sklearn.feature_extraction.text import TfidfVectorizer

    if len(texts) <= count:
        return list(range(len(texts)))
    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 4), sublinear_tf=True, dtype=np.float32)
    vectors = vectorizer.fit_transform(text[:2000] for text in texts)
    return list(dict.fromkeys(kmeans_plusplus(vectors, count, random_state=0)[1].tolist()))

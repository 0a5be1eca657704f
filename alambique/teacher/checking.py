"""Try a teacher on the user's own examples before it is paid for the rest."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from alambique.errors import AlambiqueError
from alambique.formatting import counted
from alambique.task.example import Example
from alambique.task.metrics import Grades, Kind, grade
from alambique.task.split import apart_from
from alambique.teacher.labeller import Labeller, check_some_usable, key_of
from alambique.teacher.prompt import own_answers
from alambique.teacher.shots import MOST_EXAMPLES, NearestShots, in_random_order

CHECKED_EXAMPLES, FEWEST_TO_JUDGE = 50, 5
CHECK_SHARE = 0.2  # The check takes at most this share of --max-requests.
FEWEST_TO_SEARCH = 100  # Among fewer examples, a row has no near ones.
NEAREST_GAIN = 0.05  # The nearest examples cost more than a fixed set, and must add this much to the score.

log = logging.getLogger(__name__)


def _checked_rows(labeller: Labeller, examples: Sequence[Example]) -> list[Example]:
    shown, limit = {row.prompt.text for row in labeller.prompt.shown}, labeller.budget.limit
    most = CHECKED_EXAMPLES if limit is None else min(CHECKED_EXAMPLES, int(CHECK_SHARE * limit))
    return in_random_order([row for row in own_answers(examples) if row.prompt.text not in shown])[:most]


def try_nearest_shots(labeller: Labeller, examples: Sequence[Example]) -> None:
    """Have the teacher shown each row's nearest examples, if it then does clearly better on the checked ones."""
    prompt, journal, limit = labeller.prompt, labeller.journal, labeller.budget.limit
    if not prompt.shots or len(own := own_answers(examples)) < 2 * FEWEST_TO_SEARCH:
        return
    rows = _checked_rows(labeller, examples)
    # The other half stays unseen, since the test may be drawn from it.
    pool = apart_from(rows, in_random_order(own)[-min(len(own) // 2, MOST_EXAMPLES) :])

    def is_better() -> bool:
        is_affordable = limit is None or CHECK_SHARE * limit >= 2 * CHECKED_EXAMPLES
        if not is_affordable or len(pool) < FEWEST_TO_SEARCH / 2 or len(journal.replies) > 2 * CHECKED_EXAMPLES:
            return False
        fixed = labeller.ask([row.prompt for row in rows])
        prompt.nearest = NearestShots(pool)
        questions = [prompt.question(row.prompt) for row in rows]
        replies = labeller.ask_freely(questions, prompt.shape.reply_schema, prompt.max_tokens)
        near = [prompt.read(reply, row.prompt) for reply, row in zip(replies, rows, strict=True)]
        expected = list(map(prompt.spelt, rows))
        before, after = (grade(prompt.shape.kind, [each.answer for each in way], expected) for way in (fixed, near))
        log.info("With fixed examples the teacher scores %s, and with the nearest %s.", before.score(), after.score())
        if wins := after.mean >= before.mean + NEAREST_GAIN:
            journal.replace({key_of(row.prompt): reply for row, reply in zip(rows, replies, strict=True)})
        return wins

    prompt.nearest = NearestShots(pool) if journal.remembered("nearest shots", is_better) else None


def check_teacher(labeller: Labeller, examples: Sequence[Example]) -> dict[str, Any] | None:
    """Score the teacher on the user's examples that it was not shown, and stop if a fixed answer would do better."""
    prompt, rows = labeller.prompt, _checked_rows(labeller, examples)
    readings = labeller.ask([row.prompt for row in rows])
    if len(rows) >= FEWEST_TO_JUDGE:
        check_some_usable(readings)
    pairs = [
        (each.answer, prompt.spelt(row)) for each, row in zip(readings, rows, strict=True) if not each.reply.failed
    ]
    if not pairs:
        return None
    expected = [answer for _, answer in pairs]
    grades = grade(prompt.shape.kind, [answer for answer, _ in pairs], expected)
    result = asdict(grades.score())
    log.info("On %s that it was not shown, the teacher scores %s.", counted(len(pairs), "example"), grades.score())
    _check_beats_baseline(prompt.shape.kind, grades, expected)
    if result["score"] < 0.5:
        log.warning("A student will learn those errors. A larger teacher or a clearer --system may do better.")
    return result | {"shown": len({row.prompt.text for row in prompt.shown})}


def _check_beats_baseline(kind: Kind, grades: Grades, expected: list[str]) -> None:
    commonest, count = Counter(expected).most_common(1)[0]
    if len(expected) < FEWEST_TO_JUDGE or count < 2:
        return
    baseline = grade(kind, [commonest] * len(expected), expected)
    # Where one answer dominates, a teacher that finds the rare ones is of use though it scores under the baseline.
    is_common = np.array([answer == commonest for answer in expected])
    finds_both = all(grades.right[rows].mean() > 0.5 for rows in (is_common, ~is_common) if rows.any())
    if grades.mean < baseline.mean and not finds_both:
        raise AlambiqueError(
            f"the teacher does worse on your examples than the baseline of always answering {commonest!r:.60}, which "
            f"scores {baseline.score()}, so the other rows were not asked about. "
            "Explain the task with --system, or choose a larger teacher."
        )

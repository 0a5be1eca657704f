"""Score a student beside its teacher, and say whether it is good enough and what would help."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from alambique.backends.answerers import Question, open_answerer
from alambique.backends.reply import Reply
from alambique.evals.predictions import Prediction, write_predictions
from alambique.formatting import counted, human_size, table
from alambique.models.resolve import ModelRef, resolve
from alambique.task.bootstrap import paired_difference
from alambique.task.example import Example
from alambique.task.metrics import confident_share, grade, score_in_words, summarise
from alambique.task.spec import AnswerShape
from alambique.teacher.labeller import Labeller

TOLERANCE = 0.05  # A student this close to its teacher is good enough.
# Without a teacher's score on the user's labels, these are good enough.
ENOUGH = {"accuracy": 0.8, "chrf": 0.6}
TARGET = {"accuracy": 0.95, "chrf": 0.8}  # The confident rows should then score this.
TRAINING_ROWS_SCORED = 100
UNDERTRAINED = 0.9

Facts = dict[str, Any]


def score_teacher(teaching: Labeller, test: Sequence[Example], shape: AnswerShape, own_labels: bool) -> Facts:
    teacher = teaching.teacher
    answers = [each.answer for each in teaching.ask([row.prompt for row in test])]
    metric, scores = grade(shape.kind, answers, [row.answer or "" for row in test])
    facts = {"name": teacher.name, "parameters": teacher.parameters, "answers_per_second": teaching.rows_per_second}
    return facts | (summarise(metric, scores) | {"scores": scores.tolist()} if own_labels else {"score": None})


def score_student(
    run: Path,
    test: Sequence[Example],
    train: Sequence[Example],
    shape: AnswerShape,
    teacher: Facts | None,
    predictions: Path,
    device: str,
) -> Facts:
    """Return the student's figures, its comparison with the teacher, and its threshold of confidence."""
    sample = train[:: 1 + len(train) // TRAINING_ROWS_SCORED]
    most = _room_for_answers(resolve(str(run)), [*test, *sample])
    with closing(open_answerer(str(run), None, device, shape.labels)) as student:

        def ask(rows: Sequence[Example]) -> tuple[list[Reply], str, np.ndarray]:
            found = dict(student.answer([Question(row.prompt) for row in rows], most))
            replies = [found[index] for index in range(len(rows))]
            return replies, *grade(shape.kind, [each.text for each in replies], [row.answer or "" for row in rows])

        on_training_rows = float(ask(sample)[2].mean())  # This also warms the model up, before it is timed.
        started = time.monotonic()
        replies, metric, scores = ask(test)
        speed = len(test) / (time.monotonic() - started)
        facts = {"parameters": student.parameters, "answers_per_second": speed, "training_score": on_training_rows}
    made = [
        Prediction(row.prompt.text, row.answer or "", reply.text, bool(score > 0.999), reply.confidence, {})
        for row, reply, score in zip(test, replies, scores, strict=True)
    ]
    write_predictions(predictions, {"test": made})
    mine, theirs = summarise(metric, scores), teacher and teacher.get("scores")
    target = float(np.mean(theirs)) if theirs else TARGET[metric]
    return {
        "student": facts | mine,
        "against_teacher": paired_difference(scores - theirs, np.ones(len(scores)), False) if theirs else None,
        "confidence": confident_share(scores, np.array([reply.confidence or 0.0 for reply in replies]), target),
        "good_enough": bool(mine["score"] >= (target - TOLERANCE if theirs else ENOUGH[metric])),
    }


def _room_for_answers(student: ModelRef, rows: Sequence[Example]) -> int:
    """Return the most tokens to generate. A student that repeats itself would otherwise hold up its whole batch."""
    if student.decides:
        return 1
    return 16 + 3 * max(len(student.vocabulary.backend.encode(row.answer or "").ids) for row in rows) // 2


def advice(result: Facts, minutes: float, ended_by_clock: bool, pretrained: bool) -> list[str]:
    """Return what would help, judging by whether the student has learned its own training rows."""
    student, teacher, rows = result["student"], result["teacher"], result["rows"]["train"]
    found, learned = [], f"{100 * student['training_score']:.0f}{'%' if student['metric'] == 'accuracy' else ' chrF'}"
    if teacher and teacher["score"] is not None and teacher["score"] < ENOUGH[student["metric"]]:
        found.append("The teacher is weak on your labels. A larger one, or a clearer --system, would raise both.")
    if result["good_enough"]:
        return found
    if student["training_score"] < UNDERTRAINED:
        remedy = f"--minutes {4 * minutes:g}" if ended_by_clock else "a larger student, or more consistent answers"
        found.append(f"It has not learned its training rows yet ({learned}). Try {remedy}, with a new --out.")
    elif student["training_score"] - student["score"] > TOLERANCE:
        source = "" if teacher else " They need no answers if you give --teacher."
        found.append(f"It does better on its {rows:,} training rows ({learned}), so more rows would help.{source}")
    if not pretrained:
        found.append("It knows only your rows. --base HuggingFaceTB/SmolLM2-135M starts from a model that knows more.")
    return [*found, f"Read its errors in {result['predictions']}."]


def outcome_lines(result: Facts) -> Iterator[str]:
    student, teacher, rows = result["student"], result["teacher"], counted(result["rows"]["test"], "row")
    own_labels = result["scored_on"] == "labels"
    heading = ("score" if own_labels else "agreement with the teacher") + " (95% interval)"
    models = [*([("teacher", teacher)] if teacher else []), ("student", student)]
    yield from table([("", heading, "parameters", "answers a second"), *(_cells(*each) for each in models)])
    whose = "the student never saw" if not (teacher and own_labels) else "neither model saw"
    yield f"\nScored against {'your own labels' if own_labels else 'the teacher'}, on {rows} that {whose}."
    if sure := result["confidence"]:
        reached = score_in_words({"metric": student["metric"], "score": sure["accuracy"], "interval": None})
        yield (
            f"With a confidence of {sure['threshold']:.3f} or more, the student takes {sure['share']:.0%} of the rows, "
            f"and scores {reached} on them." + (" Pass the others on." if sure["share"] < 1 else "")
        )
    else:
        yield "No threshold of confidence picks out rows on which the student is reliable."
    if not result["good_enough"]:
        yield "\nThe student is not good enough yet."
    yield from (f"- {line}" for line in result["advice"])
    yield f"\nThe release is in {result['release']} ({human_size(student['bytes'])}). Its README.md shows its use."


def _cells(role: str, facts: Facts) -> tuple[str, ...]:
    speed, size = facts["answers_per_second"], facts["parameters"]
    score = "" if facts["score"] is None else score_in_words(facts)
    return role, score, f"{size:,}" if size else "unknown", f"{speed:,.1f}" if speed else ""

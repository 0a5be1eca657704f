"""Judge the shipped student beside its teacher and the baselines, and say what would help."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from alambique.distill.answering import Answered
from alambique.distill.records import Entry, RowsRecord, StudentRecord, Verdict
from alambique.files import sha256_file
from alambique.students.protocol import Standing, Wishes
from alambique.task.metrics import Grades, field_scores, in_words
from alambique.task.threshold import choose_threshold, coverage_at, rows_needed

TOLERANCE = 0.05  # A student this close to its teacher is good enough, unless the teacher is below FLOOR.
ENOUGH = {"accuracy": 0.8, "f1": 0.8, "chrf": 0.6}  # These stand in where there is no teacher's score.
FLOOR = 0.5
TARGET = {"accuracy": 0.95, "f1": 0.95, "chrf": 0.8}  # Sure answers must reach this, or the teacher's score.
HIGHEST_TARGET = 0.99  # No number of rows could show that a student is always right.
UNDERTRAINED = 0.9
PER_ROW = ("answers", "unscored")


@dataclass(frozen=True)
class Scored:
    """Holds the shipped file's answers."""

    file: Path
    file_scored: bool
    dev: Answered
    test: Answered
    training: Answered


def judge(
    scored: Scored,
    rows: RowsRecord,
    winner: Standing,
    standings: Sequence[Standing],
    wishes: Wishes,
    accuracy: float | None,
) -> Verdict:
    task, test = rows.task, scored.test
    ours, theirs = _beside_teacher(rows, test)
    target = accuracy or _default_target(task.metric, theirs)
    threshold = choose_threshold(scored.dev.grades, scored.dev.confidences, target)
    baselines = task.baselines(test.examples)
    reason = _objection(test.grades, baselines, theirs)
    student = StudentRecord(
        **asdict(test.grades.score()),
        exact=None if task.metric == "chrf" else float(test.grades.right.mean()),
        parameters=winner.parameters,
        answers_per_second=len(test.examples) / max(test.seconds, 1e-9),
        training_score=scored.training.grades.mean,
        file=scored.file.name,
        bytes=scored.file.stat().st_size,
        sha256=sha256_file(scored.file),
        file_scored=scored.file_scored,
    )
    teacher = (
        {key: value for key, value in asdict(rows.teacher).items() if key not in PER_ROW} if rows.teacher else None
    )
    advice = _advice(student, rows, theirs, winner, wishes) if reason else []
    if theirs and theirs.mean < ENOUGH[task.metric]:
        advice.insert(0, "The teacher is weak on your labels. A larger one, or a clearer --system, would raise both.")
    if threshold is None and (needed := rows_needed(target)) > (scored.dev.grades.sizes > 0).sum():
        advice.append(
            f"To promise {100 * target:g}% takes {needed:,} dev rows with answers. Give more rows, or lower --accuracy."
        )
    return Verdict(
        student=student,
        teacher=teacher and teacher | (asdict(theirs.score()) if theirs else {"score": None}),
        against_teacher=ours.against(theirs) if theirs else None,
        baselines=[Entry(name, grades.mean) for name, grades in baselines.items()],
        candidates=[Entry(e.title, e.score, e.parameters, e.seconds, e == winner) for e in standings],
        fields=field_scores(task.kind, test.texts, [each.answer or "" for each in test.examples])
        if task.kind != "text"
        else [],
        confidence=None if threshold is None else coverage_at(threshold, test.grades, test.confidences, target),
        accuracy=target,
        good_enough=not reason,
        reason=reason,
        scored_on=rows.scored_on,
        advice=advice,
    )


def _beside_teacher(rows: RowsRecord, test: Answered) -> tuple[Grades, Grades | None]:
    """Return the student's and the teacher's grades, on the test rows that both answered."""
    answers, unscored = (rows.teacher.answers, set(rows.teacher.unscored)) if rows.teacher else (None, set())
    places, texts = [place for place in range(len(test.examples)) if place not in unscored], test.texts
    if not (answers and places):
        return test.grades, None
    examples, grade = [test.examples[place] for place in places], rows.task.grade
    return grade([texts[at] for at in places], examples), grade([answers[at] for at in places], examples)


def _default_target(metric: str, teacher: Grades | None) -> float:
    counted = teacher.right[teacher.sizes > 0] if teacher else ()
    return round(min(max(TARGET[metric], float(sum(counted) / max(len(counted), 1))), HIGHEST_TARGET), 3)


def _objection(ours: Grades, baselines: dict[str, Grades], teacher: Grades | None) -> str | None:
    """Return why the student is not good enough, or None if it is."""
    for name, baseline in sorted(baselines.items(), key=lambda pair: -pair[1].mean):
        if ours.against(baseline)["verdict"] != "better":
            return f"it is not clearly better than {name}, which scores {in_words(ours.metric, baseline.mean)}"
    if teacher and ours.mean < teacher.mean - TOLERANCE:
        return f"it is more than {100 * TOLERANCE:g} points behind its teacher"
    if ours.mean < (needed := FLOOR if teacher else ENOUGH[ours.metric]):
        return f"it scores under {in_words(ours.metric, needed)}"
    return None


def _advice(
    student: StudentRecord, rows: RowsRecord, teacher: Grades | None, winner: Standing, wishes: Wishes
) -> list[str]:
    """Return what would help, judging by whether the student has learned its own training rows."""
    learned, found = in_words(student.metric, student.training_score), []
    if winner.ceiling < UNDERTRAINED and student.score > 0.8 * winner.ceiling:
        found.append(
            "Many answers are neither in their input nor among the labels. "
            "A language model can write them: try --format gguf with --base."
        )
    elif student.training_score < UNDERTRAINED:
        remedy = (
            f"--minutes {4 * wishes.minutes:g}"
            if winner.ended_by_clock
            else "a larger student, or more consistent answers"
        )
        found.append(f"It has not learned its training rows yet ({learned}). Try {remedy}, with a new --out.")
    elif student.training_score - student.score > TOLERANCE:
        source = "" if rows.teacher else " They need no answers if you give --teacher."
        found.append(
            f"It does better on its {rows.counts['train']:,} training rows ({learned}), "
            f"so more rows would help.{source}"
        )
    return found

"""Write the files that a job's students are trained and scored on."""

import logging
from dataclasses import replace

from alambique.distill.declared import with_named_rows
from alambique.distill.job import Job
from alambique.distill.records import RowsRecord
from alambique.distill.rows import Rows, scored_on
from alambique.distill.teaching import teach
from alambique.files import sha256_file
from alambique.formatting import counted
from alambique.models.progress import still
from alambique.students.protocol import Wishes
from alambique.task.description import KIND_WORDS, Task, describe_task, shape_of, spelt
from alambique.task.example import Example
from alambique.task.files import write_examples
from alambique.task.frame import Frame, learn_frame
from alambique.task.spec import AnswerShape
from alambique.task.split import apart_from
from alambique.teacher.labelling import TeacherOptions, open_labeller

log = logging.getLogger(__name__)


def prepare_rows(
    job: Job,
    rows: Rows,
    teacher: TeacherOptions | None,
    task_number: str | None,
    declared: AnswerShape | None,
    wishes: Wishes,
) -> RowsRecord:
    """Write train.jsonl, dev.jsonl and test.jsonl, and the rows that have no answer."""
    if earlier := rows.earlier:
        earlier.copy_journals(job)
        frame = earlier.frame
    else:
        frame = learn_frame([*rows.data, *rows.examples], task_number, declared and list(declared.tools))[0]
    if frame != Frame():
        frame.save(job.folder)
    record = labelling = None
    if teacher:
        shown = rows.examples or rows.earlier_train or rows.answered
        with job.off_the_clock(), open_labeller(teacher, shown, job.labelled) as labeller:
            if earlier:
                earlier.recall_replies(job, labeller, dict(teacher.request))
            taught = teach(rows, frame, labeller, teacher.write, wishes)
        split, labelling, record, unanswered = taught.split, taught.labelling, taught.teacher, taught.unanswered
    else:
        with still("splitting the rows"):
            split = rows.split(frame.apply(rows.answered), frame.apply(rows.valid))
        record = earlier.teacher_on(split.test) if earlier else None
        unanswered = apart_from([*split.dev, *split.test], frame.apply(rows.unanswered))
    split = with_named_rows(split, declared)
    task = describe_task([*split.train, *split.dev, *split.test])
    sides = {job.train: split.train, job.dev: split.dev, job.test: split.test}
    sides = {path: [_spelt(task, row) for row in side] for path, side in sides.items()}
    sides |= {job.unanswered: unanswered} if unanswered else {}
    if unanswered and not teacher:
        log.info(
            "%s no answer. --teacher would answer them.",
            counted(len(unanswered), "row") + (" has" if len(unanswered) == 1 else " have"),
        )
    with still("writing the rows"):
        for path, side in sides.items():
            write_examples(path, side, task)
    counts = {"train": len(split.train), "dev": len(split.dev), "test": len(split.test)}
    log.info(
        "The answers are %s. %s",
        KIND_WORDS[task.kind],
        "{train:,} rows train, {dev:,} choose the student, and {test:,} test it.".format(**counts),
    )
    before = earlier.job.state.rows if earlier else None
    schema = declared.schema if declared else before.schema if before and before.schema_is_declared else None
    is_declared = schema is not None
    if task.kind == "json" and not schema:
        schema = shape_of([row for row in sides[job.train] if row.answer]).schema
    digests = {path.name: sha256_file(path) for path in sides}
    return RowsRecord(task, scored_on(split.test), counts, digests, schema, record, labelling, is_declared)


def _spelt(task: Task, row: Example) -> Example:
    answer = spelt(task, row.answer or "")
    return row if answer == row.answer else replace(row, answer=answer)

"""Write the files that a job's students are trained and scored on."""

import logging
from dataclasses import replace

from alambique.distill.job import Job
from alambique.distill.records import RowsRecord
from alambique.distill.rows import Rows, scored_on
from alambique.distill.teaching import split_with_teacher
from alambique.files import sha256_file
from alambique.formatting import counted
from alambique.task.description import KIND_WORDS, describe_task, shape_of, spelt
from alambique.task.files import write_examples
from alambique.task.frame import Frame, learn_frame
from alambique.task.split import near_copy_groups
from alambique.teacher.labelling import TeacherOptions, open_labeller

log = logging.getLogger(__name__)


def prepare_rows(job: Job, rows: Rows, teacher: TeacherOptions | None, task_number: str | None) -> RowsRecord:
    """Write train.jsonl, dev.jsonl and test.jsonl, and the rows that have no answer."""
    if earlier := rows.earlier:
        earlier.copy_journals(job)
        frame = earlier.frame
    else:
        frame = learn_frame([*rows.data, *rows.examples], task_number, teacher.tools if teacher else None)[0]
    if frame != Frame():
        frame.save(job.folder)
    record = labelling = None
    if teacher:
        shown = rows.examples or rows.earlier_train or rows.answered
        with job.off_the_clock(), open_labeller(teacher, shown, job.labelled) as labeller:
            if earlier:
                earlier.recall_replies(job, labeller, dict(teacher.request))
            split, labelling, record = split_with_teacher(rows, frame, labeller, job.labelled)
    else:
        split = rows.split(frame.apply(rows.answered), frame.apply(rows.valid))
        record = earlier.teacher_on(split.test) if earlier else None
    task = describe_task([*split.train, *split.dev, *split.test])
    sides = {job.train: split.train, job.dev: split.dev, job.test: split.test}
    sides = {path: [replace(row, answer=spelt(task, row.answer or "")) for row in side] for path, side in sides.items()}
    if not teacher and (unanswered := frame.apply(rows.unanswered)):
        held = [*split.dev, *split.test]
        groups = near_copy_groups([row.prompt.text for row in (*unanswered, *held)])
        taken = set(groups[len(unanswered) :])
        sides[job.unanswered] = [row for row, group in zip(unanswered, groups, strict=False) if group not in taken]
        log.info(
            "%s no answer. --teacher would answer them.",
            counted(len(unanswered), "row") + (" has" if len(unanswered) == 1 else " have"),
        )
    for path, side in sides.items():
        write_examples(path, side, task)
    counts = {"train": len(split.train), "dev": len(split.dev), "test": len(split.test)}
    log.info(
        "The answers are %s. %s",
        KIND_WORDS[task.kind],
        "{train:,} rows train, {dev:,} choose the student, and {test:,} test it.".format(**counts),
    )
    schema = shape_of(sides[job.train]).schema if task.kind == "json" else None
    digests = {path.name: sha256_file(path) for path in sides}
    return RowsRecord(task, scored_on(split.test), counts, digests, schema, record, labelling)

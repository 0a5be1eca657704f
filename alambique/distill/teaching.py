"""Have a teacher answer the rows of a job that need it, and score it on the test rows."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from alambique.backends.answerers import decides, local_model
from alambique.distill.records import TeacherRecord
from alambique.distill.rows import Rows, scored_on
from alambique.evals.leaks import find_leaks
from alambique.evals.overlap import telltale
from alambique.formatting import counted
from alambique.task.conflicts import row_key
from alambique.task.example import Example
from alambique.task.frame import Frame
from alambique.task.split import Split
from alambique.teacher.labeller import Labeller
from alambique.teacher.labelling import check_teacher, label_rows
from alambique.teacher.provenance import teacher_licence

log = logging.getLogger(__name__)


def split_with_teacher(
    rows: Rows, frame: Frame, labeller: Labeller, out: Path
) -> tuple[Split, dict[str, Any], TeacherRecord]:
    """Have the teacher answer what the user did not. It reads each row whole, and the student without the frame."""
    given, wanted = rows.answered, set(map(row_key, rows.unanswered))
    checked = check_teacher(labeller, rows.examples or given)
    answered, counts = label_rows(labeller, rows.data, given, out)
    unseen = _unseen(rows.valid or given, labeller)
    if rows.valid and (seen := len(rows.valid) - len(unseen)):
        log.warning("The teacher has seen %s of --valid, which the scores leave out.", counted(seen, "row"))
    whole = {row.row.file.name + row.row.place: row.prompt for row in unseen}
    examples = frame.apply([*given, *(row for row in answered if row_key(row) in wanted)])
    testable = [row for row in examples if row.row.file.name + row.row.place in whole]
    split = rows.split(examples, frame.apply(unseen) if rows.valid else [], testable)
    answers = None
    if scored_on(split.test) == "labels":
        prompts = [whole.get(row.row.file.name + row.row.place, row.prompt) for row in split.test]
        readings = labeller.ask(prompts, expects_faults=True)
        answers = [each.answer and frame.read_reply(each.answer) for each in readings]
    teacher = labeller.teacher
    record = TeacherRecord(
        teacher.name, teacher.parameters, labeller.rows_per_second, teacher_licence(teacher), answers
    )
    return split, json.loads(json.dumps(counts | {"examples": checked})), record


def _unseen(rows: Sequence[Example], labeller: Labeller) -> list[Example]:
    """Return the rows that the teacher was neither shown as examples nor, as far as is known, trained on."""
    shown, teacher = set(map(row_key, labeller.prompt.shots)), labeller.teacher
    texts = [row.prompt.text if decides(teacher) else telltale(row.prompt.text, row.answer or "") for row in rows]
    leaks = find_leaks(model, [[text] for text in texts]) if (model := local_model(teacher)) else [None] * len(rows)
    seen = [leak and leak["items"] for leak in leaks]
    return [row for row, was_seen in zip(rows, seen, strict=True) if not was_seen and row_key(row) not in shown]

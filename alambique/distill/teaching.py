"""Spend a teacher's requests on a job: on dev and test first, then on the rows that teach most, then on writing more.

The rows are split before any is asked about, so dev and test are a random sample however the others are chosen. The
teacher reads each row whole, and the student without the frame.
"""

import json
import logging
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from alambique.backends.answerers import decides, local_model
from alambique.distill.conforming import conformed
from alambique.distill.declared import named_rows
from alambique.distill.few_rows import FEW_ROWS, split_few, with_usual_sizes, with_written
from alambique.distill.quick_student import QuickStudent
from alambique.distill.records import TeacherRecord
from alambique.distill.rows import FEWEST_ROWS, Rows, scored_on
from alambique.errors import AlambiqueError
from alambique.evals.leaks import find_leaks
from alambique.evals.overlap import telltale
from alambique.files import fingerprint
from alambique.formatting import counted
from alambique.students.protocol import Wishes
from alambique.task.conflicts import row_key, with_fixes
from alambique.task.example import Example
from alambique.task.frame import Frame
from alambique.task.split import Split, apart_from
from alambique.teacher.checking import CHECK_SHARE, CHECKED_EXAMPLES, check_teacher
from alambique.teacher.choosing import CANDIDATES, choose_rows
from alambique.teacher.labeller import NOT_ASKED, Labeller
from alambique.teacher.labelling import label_rows, say_cost
from alambique.teacher.provenance import teacher_licence
from alambique.teacher.writing import write_inputs

# Unasked, the teacher writes if there are fewer rows than either of these asks for.
ENOUGH_ROWS, ENOUGH_ROWS_A_LABEL = 100, 5
WRITTEN_A_LABEL, FEWEST_WRITTEN, MOST_WRITTEN, UNASKED_REQUESTS = 40, 300, 800, 1000
REQUESTS_A_WRITTEN_ROW = 1.3
POOL_A_REQUEST = 10  # Rows are chosen from a sample of so many for each request, since each one is encoded.
SHOWN_TO_WRITER = 2000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Taught:
    split: Split
    unanswered: list[Example]  # The teacher was not asked about these, or gave no answer.
    labelling: dict[str, Any]
    teacher: TeacherRecord


def teach(rows: Rows, frame: Frame, labeller: Labeller, write: int | None, wishes: Wishes) -> Taught:
    """Have the teacher answer what the user did not. `write` is the value of --write."""
    return _Teaching(rows, frame, labeller, QuickStudent(frame, wishes), write).run()


def _place(row: Example) -> tuple[int, str]:
    """Return what a row has in common with itself once it is answered, or without its frame."""
    return id(row.row.file), row.row.place


def _sample(rows: Sequence[Example], count: int | None) -> list[Example]:
    """Return so many of the rows, in their order. A larger count keeps those of a smaller one."""
    order = random.Random(0).sample(range(len(rows)), len(rows))
    return [rows[place] for place in sorted(order[:count])]


class _Teaching:
    def __init__(self, rows: Rows, frame: Frame, labeller: Labeller, quick: QuickStudent, write: int | None) -> None:
        self._rows, self._frame, self._labeller, self._fit = rows, frame, labeller, quick.fit
        self._by_place = {_place(row): row for row in (*rows.data, *rows.examples, *rows.valid)}
        self._given, self._earlier = frame.apply(rows.answered), rows.earlier.rows if rows.earlier else []
        self._pool = [replace(row, origin="teacher") for row in frame.apply(rows.unanswered)]
        self._unseen = _unseen(rows.valid or rows.answered, labeller)
        shown = *labeller.prompt.shown, *(rows.valid or rows.answered)
        self._seen = set(map(_place, shown)) - set(map(_place, self._unseen))
        self._limit, self._is_asked_to_write = labeller.budget.limit, write is not None
        self._to_write = self._wanted_unasked() if write is None else write
        # Real rows teach more than written ones, so they keep at least half of the requests.
        self._reserve = min(int(REQUESTS_A_WRITTEN_ROW * (write or 0)), (self._limit or 0) // 2)
        self._drawn = _sample(self._pool, self._limit and self._limit - self._reserve)
        is_first = not self._earlier and all(row.origin != "written" for row in self._given)
        self._leans_on_writing = self._to_write and is_first and len(self._given) + len(self._drawn) < FEW_ROWS

    def run(self) -> Taught:
        rows, labeller = self._rows, self._labeller
        if not self._to_write:
            rows.check_enough()
        checked = check_teacher(labeller, rows.examples or rows.answered)
        planned = self._plan()
        held = [*planned.dev, *planned.test]
        others = apart_from(held, self._pool)
        blank = [row for row in held if row.answer is None]
        say_cost(labeller, [row.prompt for row in self._whole([*blank, *others])])
        self._answered(self._whole(blank))
        record = self._score_teacher(planned.test)
        given = [row for row in planned.train if row.answer is not None]
        asked = self._ask_others(given, planned.dev, others)
        written = self._write([*given, *others], self._whole(held)) if self._to_write else []
        answered, counts = label_rows(labeller, [*asked, *written], rows.answered, labeller.journal.out)
        waiting = set(map(_place, self._pool))
        said = {row.prompt.text: row for row in self._as_learned([row for row in answered if _place(row) in waiting])}

        def filled(side: Iterable[Example]) -> list[Example]:
            found = (row if row.answer is not None else said.get(row.prompt.text) for row in side)
            return [row for row in found if row]

        split = Split(filled([*given, *others]), filled(planned.dev), filled(planned.test))
        if self._leans_on_writing and len(written) < len(held) - len(rows.valid):
            split = with_usual_sizes(split, bool(rows.valid))
        split = with_written(split, self._as_learned(written))
        self._check_can_train(split)
        counts |= {"rows": len(rows.data), "already_answered": sum(row.answer is not None for row in rows.data)}
        counts |= {"not_asked": len(rows.data) - len(asked), "inputs_written": len(written), "examples": checked}
        unanswered = [row for row in others if row.prompt.text not in said]
        return Taught(split, unanswered, json.loads(json.dumps(counts)), record)

    def _whole(self, rows: Iterable[Example]) -> list[Example]:
        """Return the rows as the teacher reads them."""
        return [self._by_place.get(_place(row), row) for row in rows]

    def _as_learned(self, rows: Sequence[Example]) -> list[Example]:
        """Return newly answered rows without their frame, and in the form of an earlier version's."""
        return conformed(self._frame.apply(rows), self._earlier)

    def _answered(self, rows: Sequence[Example]) -> list[Example]:
        """Return those of the rows that have an answer, or that the teacher gives one."""
        readings = iter(self._labeller.ask([row.prompt for row in rows if row.answer is None]))
        found = (
            row if row.answer is not None else replace(row, answer=next(readings).answer, origin="teacher")
            for row in rows
        )
        return [row for row in found if row.answer is not None]

    def _wanted_unasked(self) -> int:
        labels = len(self._labeller.prompt.shape.labels)
        enough, keys = max(ENOUGH_ROWS, ENOUGH_ROWS_A_LABEL * labels), set[str]()
        for row in (*self._earlier, *self._given, *self._pool):
            keys.add(row_key(row))
            if len(keys) >= enough:
                return 0
        wanted = max(FEWEST_WRITTEN, min(WRITTEN_A_LABEL * labels, MOST_WRITTEN)) if labels else MOST_WRITTEN
        return wanted if self._labeller.teacher.chats else 0

    def _plan(self) -> Split:
        """Split the answered rows with a random sample of the others, which is as large as the budget."""
        rows, unseen = self._rows, self._unseen
        if rows.valid and (seen := len(rows.valid) - len(unseen)):
            log.warning("The teacher has seen %s of --valid, which the scores leave out.", counted(seen, "row"))
        examples = [*self._given, *self._drawn]
        testable = [row for row in examples if _place(row) not in self._seen]
        valid = self._frame.apply(unseen) if rows.valid else []
        if self._leans_on_writing:
            return split_few(with_fixes(examples), valid, testable)
        return rows.split(examples, valid, testable)

    def _score_teacher(self, test: Sequence[Example]) -> TeacherRecord:
        """Put the test rows to the teacher, if they have the user's own answers."""
        labeller, teacher, answers, unscored = self._labeller, self._labeller.teacher, None, []
        places = [place for place, row in enumerate(test) if _place(row) not in self._seen]
        if self._limit:
            spare = self._limit - len(self._pool) - self._reserve - CHECKED_EXAMPLES
            places = sorted(places, key=lambda place: fingerprint(test[place].prompt.text))
            places = places[: max(spare, int(CHECK_SHARE * self._limit))]
        if scored_on(test) == "labels" and places:
            readings = labeller.ask([row.prompt for row in self._whole(test[at] for at in places)], expects_faults=True)
            if failed := sum(each.reply.failed and each is not NOT_ASKED for each in readings):
                log.warning("The teacher's score leaves out %s that the server failed on.", counted(failed, "row"))
            said = {at: each.answer for at, each in zip(places, readings, strict=True) if not each.reply.failed}
            found = (said.get(place) for place in range(len(test)))
            answers = [answer and self._frame.read_reply(answer) for answer in found] if said else None
            unscored = [place for place in range(len(test)) if place not in said] if said else []
        facts = teacher.name, teacher.parameters, labeller.rows_per_second, teacher_licence(teacher)
        return TeacherRecord(*facts, answers, unscored)

    def _ask_others(self, given: Sequence[Example], dev: Sequence[Example], others: Sequence[Example]) -> list[Example]:
        """Ask about the rows that may train, or those that teach most. Return the rows of --data that were reached."""
        labeller, data, left = self._labeller, self._rows.data, self._labeller.budget.left
        blank = [row for row in data if row.answer is None]
        if left is None or len(labeller.unanswered([row.prompt for row in blank])) <= max(left - self._reserve, 0):
            self._answered(blank)
        else:
            shape = labeller.prompt.shape
            pool = self._whole(_sample(others, max(CANDIDATES, POOL_A_REQUEST * (self._limit or 0))))
            log.info("--max-requests does not reach every row, so those that teach most are chosen.")
            # A quick student cannot write free text, so its score must not end the rounds.
            scored = self._answered(self._whole(dev)) if shape.kind != "text" else []
            known = [*self._whole(given), *named_rows(shape if shape.is_declared else None)]
            choose_rows(labeller, pool, self._fit, known, scored, self._reserve)
        return labeller.with_replies(data)

    def _write(self, train: Sequence[Example], held: Sequence[Example]) -> list[Example]:
        labeller = self._labeller
        known = self._answered(labeller.with_replies(self._whole(train)))
        if not self._is_asked_to_write:
            log.info("There are too few rows to learn from, so the teacher writes more. --write 0 turns that off.")
        # A row that the server failed on may be answered by a rerun, which must not change what the writer is asked.
        by_key = {fingerprint(row.prompt.text)[:16]: row for row in known}
        name = f"shown to the writer {fingerprint([row.prompt.text for row in held])[:16]}"
        shown = labeller.journal.remembered(name, lambda: sorted(by_key)[:SHOWN_TO_WRITER])
        like = [by_key[key] for key in shown if key in by_key]
        most = None if self._is_asked_to_write else UNASKED_REQUESTS
        return write_inputs(labeller, self._to_write, like, held, self._fit, most).rows

    def _check_can_train(self, split: Split) -> None:
        if not (split.dev and split.test and len(split.train) >= FEWEST_ROWS // 2):
            spent = self._labeller.budget.left is not None and self._labeller.budget.left < FEWEST_ROWS
            remedy = "Raise --max-requests" if spent else "Give more rows, or choose a larger teacher"
            raise AlambiqueError(
                f"too few rows have an answer: {len(split.train):,} to train on, {len(split.dev):,} for dev and "
                f"{len(split.test):,} for the test. {remedy}. The answers so far are kept."
            )


def _unseen(rows: Sequence[Example], labeller: Labeller) -> list[Example]:
    """Return the rows that the teacher was neither shown as examples nor, as far as is known, trained on."""
    shown, teacher = set(map(row_key, labeller.prompt.shown)), labeller.teacher
    texts = [row.prompt.text if decides(teacher) else telltale(row.prompt.text, row.answer or "") for row in rows]
    leaks = find_leaks(model, [[text] for text in texts]) if (model := local_model(teacher)) else [None] * len(rows)
    seen = [leak and leak["items"] for leak in leaks]
    return [row for row, was_seen in zip(rows, seen, strict=True) if not was_seen and row_key(row) not in shown]
